#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "rpc/protocol/platform.hpp"
#include "rpc/state/activity.hpp"

namespace troupe::rpc {

/// Runs users' code on the platform's threads, which it starts as they are needed.
///
/// Tasks may block on other tasks, so a pool of fixed size could deadlock. Here each level of
/// nesting has a lane of its own, in which a fixed number of tasks run and the rest queue.
class Executor {
 public:
  using Task = std::function<void()>;

  struct LaneId {
    int64_t level;
    bool makes_objects;
    friend auto operator<=>(const LaneId&, const LaneId&) = default;
  };

  /// The lane whose tasks never queue.
  static constexpr LaneId at_once{-1, false};
  /// The lane that dials other workers.
  static constexpr LaneId linking{-2, false};
  static constexpr int max_threads = 4096;

  Executor(Platform& platform, int width, std::shared_ptr<Activity> activity)
      : platform_(&platform), width_(width), activity_(std::move(activity)) {}

  /// Drops the tasks that have not begun.
  void stop();

  /// Returns false if the executor is stopped. Throws if `max_threads` are busy. `task` must not
  /// throw.
  bool run(LaneId lane, Task task);
  int busy_threads() const;

 private:
  struct Queued {
    Activity::Token token;
    Task task;
  };

  struct Lane {
    int running = 0;
    std::deque<Queued> queue;
  };

  void drain(LaneId lane, Queued queued, const Platform::Thread& thread);

  Platform* platform_;  // Null once it is stopped.
  int width_;
  std::shared_ptr<Activity> activity_;
  mutable std::mutex mutex_;
  std::map<LaneId, Lane> lanes_;
  std::vector<Platform::Thread> idle_;  // The most recently used is last.
  int busy_ = 0;
};

}  // namespace troupe::rpc
