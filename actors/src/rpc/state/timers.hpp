#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "rpc/protocol/platform.hpp"

namespace troupe::rpc {

/// A worker's timers. Their tasks run on the agent's thread. Any thread may call it.
class Timers {
 public:
  using Key = std::pair<Time, uint64_t>;

  explicit Timers(Platform& platform) : platform_(&platform) {}

  /// The time point `delay` from now, clamped so that the clock cannot overflow.
  Time after(Duration delay) const;
  Key add(Duration delay, std::function<void()> task);
  void remove(const Key& key);
  /// Fails `future` with a `TimeoutError`, unless it is ready within `limit`.
  void limit(const AnyFuture& future, Duration limit, std::string description);

  /// For the agent, on an `Alarm`.
  void run_due();
  /// Drops all tasks, present and future.
  void stop();

 private:
  struct Table {
    std::mutex mutex;
    std::map<Key, std::function<void()>> tasks;

    void remove(const Key& key);
  };

  void set_alarm();

  Platform* platform_;
  std::shared_ptr<Table> table_ = std::make_shared<Table>();  // Futures may outlive the worker.
  uint64_t added_ = 0;
  Time alarm_ = Time::max();  // The platform cannot take an alarm back, so only the next is set.
  bool is_stopped_ = false;
};

}  // namespace troupe::rpc
