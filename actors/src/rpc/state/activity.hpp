#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace troupe::rpc {

/// Counts a worker's unanswered calls and unfinished tasks, so that `join` can tell when all is
/// done. Work that starts other work keeps its token until the new work has a token.
class Activity : public std::enable_shared_from_this<Activity> {
 public:
  using Token = std::shared_ptr<void>;

  /// The work lasts until the token's last copy is dropped.
  Token begin() {
    const std::scoped_lock lock(mutex_);
    ++begun_;
    return {this, [owner = shared_from_this()](Activity* activity) { activity->end(); }};
  }

  /// Calls `report` once there is no work, with how much there has been. It runs on any thread, and
  /// must not block.
  void on_rest(std::function<void(int64_t)> report) {
    std::unique_lock lock(mutex_);
    waiting_.push_back(std::move(report));
    report_if_at_rest(lock);
  }

  bool is_at_rest() {
    const std::scoped_lock lock(mutex_);
    return ended_ == begun_;
  }

 private:
  void end() {
    std::unique_lock lock(mutex_);
    ++ended_;
    report_if_at_rest(lock);
  }

  void report_if_at_rest(std::unique_lock<std::mutex>& lock) {
    if (ended_ != begun_ || waiting_.empty()) return;
    const int64_t work = begun_;
    const auto waiting = std::exchange(waiting_, {});
    lock.unlock();
    for (const auto& report : waiting) report(work);
  }

  std::mutex mutex_;
  std::vector<std::function<void(int64_t)>> waiting_;
  int64_t begun_ = 0;
  int64_t ended_ = 0;
};

}  // namespace troupe::rpc
