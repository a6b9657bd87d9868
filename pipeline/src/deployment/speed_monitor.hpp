#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "troupe/pipeline/profile.hpp"

namespace troupe::pipeline {

/// Notices when the stages' speeds, relative to each other, have changed and stay so.
class SpeedMonitor {
 public:
  /// By stage: its work in a step, in any unit, and the speed that it is thought to have.
  SpeedMonitor(std::vector<double> work, std::vector<double> speeds);

  void add(const std::vector<StageProfile>& step);
  /// Once after each such change: the speeds, of which the highest is 1.
  std::optional<std::vector<double>> take_change() { return std::exchange(change_, {}); }

 private:
  void end_sample();

  std::vector<double> work_, speeds_;
  bool is_warm_ = false;
  std::vector<double> busy_;  // In the sample that is under way.
  double seconds_ = 0;
  std::deque<std::vector<double>> samples_;  // Speeds. Each differs from `speeds_`.
  std::optional<std::vector<double>> change_;
};

}  // namespace troupe::pipeline
