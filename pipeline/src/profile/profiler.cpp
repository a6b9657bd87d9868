#include "profile/profiler.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

namespace troupe {

std::string_view to_string(Activity::Kind kind) {
  constexpr std::array names{"forward",   "backward",    "input gradient", "weight gradient",
                             "optimizer", "activations", "gradients",      "sum over replicas"};
  return names.at(static_cast<size_t>(kind));
}

namespace pipeline {

double clock_time() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Profiler::add(Activity activity) {
  constexpr size_t most_activities = 1 << 16;
  activity.end = clock_time();
  const std::scoped_lock lock(mutex_);
  if (profile_.activities.size() < most_activities) profile_.activities.push_back(activity);
  if (activity.is_transfer()) return;
  if (profile_.begin == 0) profile_.begin = activity.begin;
  profile_.end = activity.end;
  profile_.busy += activity.end - activity.begin;
}

StageProfile Profiler::take_profile(const std::vector<LinkTraffic>& links) {
  const std::scoped_lock lock(mutex_);
  for (const LinkTraffic& link : links) {
    LinkTraffic since{.node = link.node, .sent = link.sent, .received = link.received};
    if (const auto before = std::ranges::find(links_, link.node, &LinkTraffic::node);
        before != links_.end()) {
      since.sent -= before->sent;
      since.received -= before->received;
    }
    if (since.sent > 0 || since.received > 0) profile_.links.push_back(since);
  }
  links_ = links;
  return std::exchange(profile_, {.begin = profile_.end});
}

}  // namespace pipeline
}  // namespace troupe
