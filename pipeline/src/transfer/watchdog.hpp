#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "troupe/tensor/stream.hpp"

namespace troupe::pipeline {

/// Finds an exchange between GPUs that will never finish, although the nodes at its ends are alive.
///
/// An exchange may wait for any length of time for a peer that is still computing. So the stages
/// tell each other how many exchanges they have started, and an exchange's time runs only once all
/// its ends have started it. Any thread may call the watchdog, and it reads no clock.
/// Only `add` calls the GPU's driver, which can block while an exchange is stuck.
class Watchdog {
 public:
  struct Exchange {
    std::vector<int> peers;
    int64_t bytes = 0;
    /// It starts when this is complete, and the exchanges before it are done.
    std::optional<Event> ready;
    Event done;
  };

  struct Stall {
    int peer = 0;
    std::string cause;
  };

  /// `patience` is the node's, in seconds.
  explicit Watchdog(double patience) : patience_(patience) {}

  /// In the order of the link stream.
  void add(uint64_t epoch, const Exchange& exchange);
  /// By peer, the counts of started exchanges that have changed since the last call.
  std::map<int, uint64_t> take_news();
  void hear(int peer, uint64_t started);
  /// Call it every so often. It reports a stall once.
  std::optional<Stall> find_stall(double now);
  void forget_before(uint64_t epoch);

 private:
  struct Open {
    std::vector<int> peers;
    int64_t bytes = 0;
    std::shared_ptr<const std::atomic<bool>> is_ready, is_done;
  };

  struct Counts {
    uint64_t started = 0, told = 0, heard = 0;
  };

  void catch_up();

  double patience_;
  std::mutex mutex_;
  uint64_t oldest_epoch_ = 0;
  std::deque<Open> open_;
  bool has_started_ = false;     // The first of `open_`.
  std::optional<double> since_;  // When all its ends were first known to have started.
  std::map<int, Counts> counts_;
};

}  // namespace troupe::pipeline
