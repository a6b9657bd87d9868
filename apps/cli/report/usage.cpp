#include "report/usage.hpp"

#include <algorithm>
#include <set>

namespace troupe::cli {

void Usage::add(const StepResult& step, int64_t tokens, Seconds took) {
  if (!std::ranges::equal(stages_, step.stages, {}, &Stage::node, &StageProfile::node))
    start_over();
  if (++steps_ == 1) stages_.assign(step.stages.size(), {});
  if (steps_ <= 2) {
    tokens_ = 0;
    time_ = {};
    bottleneck_ = {};
    for (Stage& stage : stages_) stage.busy = stage.time = 0;
  }
  tokens_ += tokens;
  time_ += took;
  for (size_t i = 0; const StageProfile& profile : step.stages) {
    Stage& stage = stages_.at(i++);
    stage = {profile.node, stage.busy + profile.busy, stage.time + profile.end - profile.begin,
             std::max(stage.peak_bytes, profile.bytes)};
  }
  last_ = step;
  bottleneck_.add(step.stages);

  ++all_steps_;
  std::set<std::string> nodes;
  for (const StageProfile& profile : step.stages) {
    if (!nodes.insert(profile.node).second) continue;
    for (const LinkTraffic& link : profile.links) {
      traffic_[{profile.node, link.peer}] += link.sent;
      if (link.peer == StageProfile::driver) traffic_[{link.peer, profile.node}] += link.received;
    }
  }
}

double Usage::tokens_per_second() const {
  return tokens_ > 0 ? static_cast<double>(tokens_) / time_.count() : 0;
}

std::vector<std::string> Usage::summary() const {
  if (stages_.empty()) return {};
  std::vector<std::string> lines{fmt::format("{:.0f} tokens/s", tokens_per_second())};
  for (size_t i = 0; i < stages_.size(); ++i) {
    lines.push_back(fmt::format("stage {}: {:.1f}% idle, at most {} MiB of tensors", i,
                                100 * stages_[i].idle_share(), (stages_[i].peak_bytes >> 20) + 1));
  }
  if (stages_.size() > 1) lines.push_back("the speed is limited by " + bottleneck());
  return lines;
}

}  // namespace troupe::cli
