#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "console/progress.hpp"
#include "troupe/pipeline/pipe.hpp"

namespace troupe::cli {

/// How the stages have used their time and their memory, since they last changed nodes. The first
/// step after a change is a warm-up, so its times count only until there is a second step.
class Usage {
 public:
  struct Stage {
    std::string node;
    double busy = 0, time = 0;
    int64_t peak_bytes = 0;

    double idle_share() const { return time > 0 ? 1 - busy / time : 0; }
  };

  void add(const StepResult& step, int64_t tokens, Seconds took);
  /// The layers have moved, even if the nodes are the same.
  void start_over() { steps_ = 0; }
  double tokens_per_second() const;
  const std::vector<Stage>& stages() const { return stages_; }
  const StepResult& last_step() const { return last_; }
  std::string bottleneck() const { return bottleneck_.describe(); }
  /// Bytes by sender and receiver. Unlike the rest, they count from the start of the process.
  const std::map<std::pair<std::string, std::string>, int64_t>& traffic() const { return traffic_; }
  int64_t all_steps() const { return all_steps_; }
  /// Lines for the end of a run; none if it took no step.
  std::vector<std::string> summary() const;

 private:
  int64_t steps_ = 0;
  int64_t tokens_ = 0;
  Seconds time_{};
  std::vector<Stage> stages_;
  StepResult last_;
  Bottleneck bottleneck_;
  int64_t all_steps_ = 0;
  std::map<std::pair<std::string, std::string>, int64_t> traffic_;
};

}  // namespace troupe::cli
