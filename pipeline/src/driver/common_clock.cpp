#include "driver/common_clock.hpp"

#include <cmath>
#include <numeric>

#include "profile/profiler.hpp"

namespace troupe::pipeline {

// A stage reads its clock at some moment of a round trip, so the error is at most half of that.
void CommonClock::compare(Coordinator& coordinator) {
  constexpr int trials = 4;
  leads_.assign(coordinator.stages(), 0);
  for (int stage = 0; stage < coordinator.stages(); ++stage) {
    if (coordinator.job().workers[stage].is_local) continue;
    double shortest = INFINITY;
    for (int trial = 0; trial < trials; ++trial) {
      const double asked = clock_time();
      coordinator.tell(coordinator.job().stage_address(stage), AskTime{});
      const double there = coordinator.await<Time>(1).front().seconds;
      const double answered = clock_time();
      if (answered - asked >= shortest) continue;
      shortest = answered - asked;
      leads_[stage] = there - std::midpoint(asked, answered);
    }
  }
  compared_ = clock_time();
}

void CommonClock::translate(Coordinator& coordinator, std::vector<StageProfile>& profiles) {
  constexpr double seconds_between = 10;
  if (leads_.empty() || clock_time() - compared_ > seconds_between) compare(coordinator);
  for (size_t stage = 0; stage < profiles.size(); ++stage) {
    StageProfile& profile = profiles[stage];
    profile.begin -= leads_[stage];
    profile.end -= leads_[stage];
    for (Activity& activity : profile.activities) {
      activity.begin -= leads_.at(activity.is_transfer() ? activity.from_stage : stage);
      activity.end -= leads_[stage];
    }
  }
}

}  // namespace troupe::pipeline
