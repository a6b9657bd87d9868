#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "work.hpp"

namespace troupe::gpu {

/// The base of a plan for `PlanCache::find_to_run`.
struct RunnablePlan {
  std::atomic<bool> has_run = false;
};

/// Caches a library's handles or plans for each device, since making one takes longer than a small
/// launch does.
template <class Plan>
class PlanCache {
 public:
  explicit PlanCache(std::string_view what) : what_(what) {}

  /// The plan for `key`, made from `arguments` if there is none. It lasts at least as long as
  /// `work`.
  Plan& find(Work& work, std::vector<int64_t> key, const auto&... arguments) {
    key.push_back(work.device());
    const std::scoped_lock lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      work.expect_may_create(what_);
      make_room();
      found = entries_.emplace(std::move(key), Entry{std::make_shared<Plan>(arguments...)}).first;
    }
    found->second.last_use = ++uses_;
    found->second.awaits_capture = work.is_rehearsal();
    work.hold(found->second.plan);
    return *found->second.plan;
  }

  /// `find`, for a plan that `work` goes on to run unless it `is_skipped`.
  Plan& find_to_run(Work& work, std::vector<int64_t> key, const auto&... arguments) {
    Plan& plan = find(work, std::move(key), arguments...);
    if (!plan.has_run.exchange(true) && work.is_rehearsal()) work.run_on_scratch();
    return plan;
  }

 private:
  struct Entry {
    std::shared_ptr<Plan> plan;
    uint64_t last_use = 0;
    bool awaits_capture = false;  // Never evicted, since the capture could not make it again.
  };

  void make_room() {
    constexpr size_t capacity = 1024;  // Only shapes that keep changing reach it.
    while (entries_.size() >= capacity) {
      const auto oldest = std::ranges::min_element(entries_, {}, [](const auto& entry) {
        return std::pair(entry.second.awaits_capture, entry.second.last_use);
      });
      if (oldest->second.awaits_capture) return;
      entries_.erase(oldest);
    }
  }

  std::string_view what_;
  std::mutex mutex_;
  std::map<std::vector<int64_t>, Entry> entries_;
  uint64_t uses_ = 0;
};

}  // namespace troupe::gpu
