#pragma once

#include <mutex>

#include "troupe/pipeline/profile.hpp"

namespace troupe::pipeline {

/// Seconds on this machine's steady clock.
double clock_time();

/// What a stage has done since it last reported. Any thread may call it.
class Profiler {
 public:
  explicit Profiler(std::vector<LinkTraffic> links) : links_(std::move(links)) {}

  /// It ends now.
  void add(Activity activity);

  /// Calls `work`, and adds it as `activity`.
  void time(Activity activity, const auto& work) {
    activity.begin = clock_time();
    work();
    add(activity);
  }

  /// Ends the page, and begins the next. `links` is the node's traffic so far.
  StageProfile take_profile(const std::vector<LinkTraffic>& links);

 private:
  std::mutex mutex_;
  StageProfile profile_;
  std::vector<LinkTraffic> links_;  // When the page began.
};

}  // namespace troupe::pipeline
