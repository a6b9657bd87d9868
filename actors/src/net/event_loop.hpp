#pragma once

// A thread that waits for descriptors and timers. Asio does the work, and is slow to compile, so
// only event_loop.cpp includes it.

#include <chrono>
#include <functional>
#include <memory>

namespace troupe::actors {

class EventLoop {
 public:
  EventLoop();
  ~EventLoop();

  /// Runs `task` after the descriptors that are ready have had a turn, and no sooner than `delay`.
  void post(std::function<void()> task, std::chrono::milliseconds delay = {});
  /// Runs `task` before the descriptors have their next turn.
  void run_next(std::function<void()> task);
  /// If no task is running, the calling thread runs `task` in the loop's place, which spares a
  /// change of thread. Returns whether it has.
  bool run_here_if_idle(const std::function<void()>& task);
  /// From now on, while events come less than 100 µs apart, the thread polls and does not sleep.
  /// Waking an idle core takes a third of a short round trip.
  void poll_when_busy();
  /// Joins the thread. Tasks that have not begun never run.
  void stop();

 private:
  friend class IoWatcher;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Waits for a descriptor, which must outlive it. Use it in the loop's tasks, or after `stop`.
class IoWatcher {
 public:
  enum class Ready : uint8_t { to_read, to_write };

  /// `on_ready` may destroy the watcher.
  IoWatcher(EventLoop& loop, int descriptor, std::function<void(Ready)> on_ready);
  IoWatcher(const IoWatcher&) = delete;
  IoWatcher& operator=(const IoWatcher&) = delete;
  ~IoWatcher();

  /// Asks for one call of `on_ready`, once the descriptor is `ready` or has failed.
  void await(Ready ready);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace troupe::actors
