#include "profile/profiler.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <tuple>
#include <utility>

namespace troupe {

std::string_view to_string(Activity::Kind kind) {
  constexpr std::array names{"forward",   "backward",    "input gradient", "weight gradient",
                             "optimizer", "activations", "gradients",      "sum over replicas"};
  return names.at(static_cast<size_t>(kind));
}

namespace pipeline {
namespace {
constexpr size_t most_activities = 1 << 16;
}

double clock_time() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Profiler::add(Activity activity) {
  activity.end = clock_time();
  const std::scoped_lock lock(mutex_);
  note(activity);
}

void Profiler::add_when(const Event& end, const Activity& activity) {
  end.then(
      [self = shared_from_this(), activity](const std::exception_ptr&) { self->add(activity); });
}

void Profiler::note(Activity activity) {
  if (!activity.is_transfer()) {
    // A device's clock is matched to the host's anew for each page, a little differently.
    activity.begin = std::max({activity.begin, profile_.begin, profile_.end});
    activity.end = std::max(activity.begin, activity.end);
    if (profile_.begin == 0) profile_.begin = activity.begin;
    profile_.end = activity.end;
    profile_.busy += activity.end - activity.begin;
  }
  if (profile_.activities.size() < most_activities) profile_.activities.push_back(activity);
}

std::shared_ptr<const Timestamp> Profiler::timestamp() const {
  return device_.is_cpu() ? nullptr : current_stream(device_)->queue()->timestamp();
}

void Profiler::add_timed(Timed timed) {
  const std::scoped_lock lock(mutex_);
  if (timed_.size() < most_activities) timed_.push_back(std::move(timed));
}

std::vector<Activity> Profiler::read_timestamps() {
  std::vector<Timed> timed;
  {
    const std::scoped_lock lock(mutex_);
    timed.swap(timed_);
  }
  if (timed.empty()) return {};
  const std::shared_ptr<const Timestamp> present = timestamp();
  current_stream(device_)->synchronize();
  const double now = clock_time();
  std::vector<Activity> activities;
  activities.reserve(timed.size());
  for (auto& [activity, begin, end] : timed) {
    activity.begin = now - present->seconds_since(*begin);
    activity.end = now - present->seconds_since(*end);
    activities.push_back(activity);
  }
  return activities;
}

StageProfile Profiler::take_profile(const std::vector<LinkTraffic>& links) {
  const std::vector<Activity> timed = read_timestamps();
  const std::scoped_lock lock(mutex_);
  for (const Activity& activity : timed) note(activity);
  if (!timed.empty()) {
    std::ranges::sort(profile_.activities, {},
                      [](const Activity& x) { return std::pair(x.end, x.begin); });
  }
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

void remove_waits_from_transfers(std::vector<StageProfile>& stages,
                                 const std::function<bool(int, int)>& are_linked) {
  using enum Activity::Kind;
  // By stage, pass, partition, microbatch, and whether the work is a forward pass.
  std::map<std::tuple<size_t, uint64_t, int, int, bool>, double> ends;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (const Activity& work : stages[stage].activities) {
      if (work.kind > input_gradient) continue;
      ends[{stage, work.pass, work.partition, work.microbatch, work.kind == forward}] = work.end;
    }
  }
  std::multimap<double, std::pair<Activity*, int>> linked;  // By their ends, with their receivers.
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    for (Activity& x : stages[stage].activities) {
      if (x.kind != activations && x.kind != gradients) continue;
      const auto source =
          ends.find({x.from_stage, x.pass, x.from_partition, x.microbatch, x.kind == activations});
      if (source != ends.end()) x.begin = std::max(x.begin, std::min(source->second, x.end));
      if (are_linked(x.from_stage, stage)) linked.insert({x.end, {&x, stage}});
    }
  }
  std::vector<double> free_since(stages.size());
  for (const auto& [end, entry] : linked) {
    const auto [transfer, to] = entry;
    transfer->begin = std::max({transfer->begin, free_since[transfer->from_stage], free_since[to]});
    free_since[transfer->from_stage] = free_since[to] = end;
  }
}

}  // namespace pipeline
}  // namespace troupe
