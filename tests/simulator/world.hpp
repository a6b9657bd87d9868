#pragma once

// Virtual time, machines, and the links between them. One seed fixes every delay and every order.

#include <cmath>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <vector>

#include "troupe/actors/address.hpp"

namespace troupe::simulator {

using Thunk = std::function<void()>;

/// A promise of the protocol is broken.
class Violation : public Error {
 public:
  using Error::Error;
};

/// The standard's distributions differ between libraries, so a seed would not replay with them.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int below(int bound) { return static_cast<int>(engine_() % bound); }
  int between(int low, int high) { return low + below(high - low + 1); }
  bool one_in(int odds) { return below(odds) == 0; }
  /// Each order of magnitude is as likely as any other.
  double spread(double low, double high) { return low * std::pow(high / low, below(1001) / 1e3); }

 private:
  std::mt19937_64 engine_;
};

/// Machines are numbered from 0, and each runs one process at a time. Links behave as a node's do:
/// they keep their order, hold what a cut stops until it is mended, and end after `patience` of
/// silence, at each end by itself.
class World {
 public:
  static constexpr double patience = 10;

  World(uint64_t seed, int machines);

  double now() const { return now_; }
  /// Runs the next action. Returns false if there is none.
  bool run_next();
  void after(double seconds, Thunk action);
  /// Likewise in a machine's present process: late if that is frozen, and never if it has died.
  void after(int machine, double seconds, Thunk action);

  /// 0 while the machine has no process.
  NodeId id(int machine) const { return machines_[machine].id; }
  static int machine_of(NodeId id) { return static_cast<int>(id % 10000); }

  /// `on_lost` hears of each of the process's links that ends.
  void boot(int machine, std::function<void(NodeId peer)> on_lost);
  /// Its peers hear of that at once, unless it dies `silently`, as in a power cut.
  void kill(int machine, bool silently);
  // Each of these is undone by the same call with the opposite `change`.
  void freeze(int machine, int change);
  void cut(int from, int to, int change);
  void slow(int machine, int change) { machines_[machine].slowdowns += change; }

  /// `done` gets the peer's id, or 0.
  void dial(int from, int to, const std::function<void(NodeId)>& done);
  bool is_linked(int from, NodeId peer) const;
  /// Without a link to that process, the message is dropped.
  void send(int from, NodeId to, Thunk deliver);

  Dice dice;
  double latency = 1e-3;

 private:
  struct Machine {
    NodeId id = 0;
    int freezes = 0, slowdowns = 0;
    std::vector<Thunk> postponed;
    std::function<void(NodeId)> on_lost;
  };

  /// What one machine knows of a link, and the messages that are on their way to it.
  struct End {
    int machine = 0;
    NodeId peer = 0;
    bool is_open = true;
    std::weak_ptr<End> other;
    std::deque<std::pair<double, Thunk>> incoming;  // With their earliest arrivals.
    uint64_t silence = 0;                           // Names the present silence, if there is one.
  };
  using EndPtr = std::shared_ptr<End>;

  EndPtr& end_at(int machine, int peer) { return ends_[machine * machines_.size() + peer]; }
  bool is_cut(int from, int to) const { return cuts_[from * machines_.size() + to] > 0; }
  void try_dial(int from, int to, int tries_left, const std::function<void(NodeId)>& done);
  void transmit(const EndPtr& to, Thunk deliver);
  void take_in(const EndPtr& end);
  void close(const EndPtr& end, bool says_so = true);
  void review(int machine, int peer);

  double now_ = 0;
  uint64_t serial_ = 0;
  std::multimap<double, Thunk> agenda_;
  std::vector<Machine> machines_;
  std::vector<EndPtr> ends_;
  std::vector<int> cuts_;
};

}  // namespace troupe::simulator
