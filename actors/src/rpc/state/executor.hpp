#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "rpc/state/activity.hpp"
#include "troupe/actors/node.hpp"

namespace troupe::rpc {

/// Runs users' code on stream actors, which it starts as they are needed.
///
/// Jobs may block on other jobs, so a pool of fixed size could deadlock. Here each level of nesting
/// has a lane of its own, in which a fixed number of jobs run and the rest queue.
class Executor {
 public:
  using Job = std::function<void()>;

  struct LaneId {
    int64_t level;
    bool makes_objects;
    friend auto operator<=>(const LaneId&, const LaneId&) = default;
  };

  /// The lane whose jobs never queue.
  static constexpr LaneId at_once{-1, false};
  static constexpr int max_threads = 4096;

  Executor(int width, std::shared_ptr<Activity> activity)
      : width_(width), activity_(std::move(activity)) {}

  void start(Node& node);
  /// Drops the jobs that have not begun.
  void stop();

  /// False if it is stopped. Throws if there is no thread to be had. `job` must not throw.
  bool run(LaneId lane, Job job);

 private:
  struct Task {
    Activity::Token token;
    Job job;
  };

  struct Lane {
    int running = 0;
    std::deque<Task> queue;
  };

  void drain(LaneId lane, Task task, const StreamPtr& stream);

  int width_;
  std::shared_ptr<Activity> activity_;
  std::mutex mutex_;
  Node* node_ = nullptr;
  std::map<LaneId, Lane> lanes_;
  std::vector<StreamPtr> idle_;  // The warmest is last.
  int busy_ = 0;
};

}  // namespace troupe::rpc
