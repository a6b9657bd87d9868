#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "rpc/protocol/platform.hpp"

namespace troupe::test {

/// Runs events in the order of their virtual times, one at a time. An event may wait for a future:
/// its thread then stops, and another thread goes on with the later events. So there is one thread
/// for each waiting event, and exactly one thread runs.
class Timeline {
 public:
  using Delay = std::chrono::nanoseconds;

  /// `between` is called before each event is chosen, and may post more.
  Timeline(uint64_t seed, std::function<void()> between);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;
  /// No event may still be waiting; see `interrupt_waits`.
  ~Timeline();

  rpc::Time now() const { return now_; }
  uint64_t draw(uint64_t bound) { return random_() % bound; }
  /// Above zero, and usually far below `longest`.
  Delay draw_delay(Delay longest);

  /// Events of the same time keep their order.
  void post(rpc::Time time, std::function<void()> event);
  /// From outside. Returns once `is_done`, or when no event is left before `end`.
  void run(rpc::Time end, std::function<bool()> is_done);

  /// For an event.
  void wait(const rpc::AnyFuture& future, std::optional<rpc::Duration> limit);
  /// Makes every wait throw, present and future.
  void interrupt_waits();

 private:
  struct Runner {
    std::condition_variable turn;
    std::thread thread;
  };

  void run_events(Runner& self);
  Runner& idle_runner();
  /// Lets `next` run, and blocks until it is the turn of `self` again.
  void hand_over(Runner& self, Runner& next);
  void await_turn(Runner& self, std::unique_lock<std::mutex>& lock);
  void resume(uint64_t wait);

  std::mt19937_64 random_;
  std::function<void()> between_;
  rpc::Time now_, end_;
  std::function<bool()> is_done_;
  std::multimap<rpc::Time, std::function<void()>> events_;

  std::mutex mutex_;
  Runner outside_;
  Runner* running_ = &outside_;
  std::list<Runner> runners_;
  std::vector<Runner*> idle_;
  std::map<uint64_t, Runner*> waiting_;
  uint64_t waits_ = 0;
  Runner* resumed_ = nullptr;  // It goes on after the present event.
  bool is_interrupted_ = false, is_closing_ = false;
  std::shared_ptr<void> lifetime_ = std::make_shared<bool>();  // Futures may outlive the timeline.
};

}  // namespace troupe::test
