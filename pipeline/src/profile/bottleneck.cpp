#include <algorithm>

#include "troupe/pipeline/profile.hpp"

namespace troupe {

void Bottleneck::add(const std::vector<StageProfile>& step) {
  stages_.resize(step.size());
  for (size_t index = 0; const StageProfile& profile : step) {
    Stage& stage = stages_[index++];
    stage.node = profile.node;
    stage.busy += profile.busy;
    stage.time += profile.end - profile.begin;
    std::map<int, double> last_arrivals;
    for (const Activity& activity : profile.activities) {
      if (!activity.is_transfer()) continue;
      double& last = last_arrivals.try_emplace(activity.from_stage, profile.begin).first->second;
      stage.transfers[activity.from_stage] +=
          std::max(activity.end - std::max(activity.begin, last), 0.0);
      last = activity.end;
    }
  }
}

std::string Bottleneck::describe() const {
  if (stages_.empty()) return "";
  const auto percent = [](double part, const Stage& stage) {
    return stage.time > 0 ? std::min(100 * part / stage.time, 100.0) : 0;
  };
  const auto busy = [&](const Stage& stage) { return percent(stage.busy, stage); };
  const auto [idlest, busiest] = std::ranges::minmax_element(stages_, {}, busy);

  constexpr double saturated = 80;
  if (busy(*busiest) >= saturated && busy(*idlest) >= 0.75 * busy(*busiest)) {
    return fmt::format("computing: every stage is at least {:.0f}% busy", busy(*idlest));
  }
  if (busy(*busiest) >= saturated) {
    return fmt::format("stage {}, on {}: it is {:.0f}% busy, and stage {} only {:.0f}%",
                       busiest - stages_.begin(), busiest->node, busy(*busiest),
                       idlest - stages_.begin(), busy(*idlest));
  }

  // A link is to blame if it is in use for about as long as the busiest stage waits.
  std::string limit = fmt::format(
      "waiting: no stage is over {:.0f}% busy; more microbatches or a larger batch would help",
      busy(*busiest));
  double most = 0.75 * (100 - busy(*busiest));
  for (const Stage& stage : stages_) {
    for (const auto& [sender, seconds] : stage.transfers) {
      if (percent(seconds, stage) <= most) continue;
      most = percent(seconds, stage);
      const Stage& from = stages_.at(sender);
      limit = fmt::format("the link from {} to {}: it is in use {:.0f}% of the time",
                          &from == &stage ? "the other replicas" : from.node, stage.node, most);
    }
  }
  return limit;
}

}  // namespace troupe
