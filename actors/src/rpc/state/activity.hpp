#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>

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

  /// Blocks until there is no work, and returns how much there has been.
  int64_t await_rest() {
    std::unique_lock lock(mutex_);
    at_rest_.wait(lock, [this] { return ended_ == begun_; });
    return begun_;
  }

 private:
  void end() {
    const std::scoped_lock lock(mutex_);
    if (++ended_ == begun_) at_rest_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable at_rest_;
  int64_t begun_ = 0;
  int64_t ended_ = 0;
};

}  // namespace troupe::rpc
