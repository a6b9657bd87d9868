#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "transfer/watchdog.hpp"
#include "troupe/tensor/communicator.hpp"

namespace troupe::pipeline {

/// One stage's communicators, one for each stage on another GPU that it exchanges tensors with.
/// Pairs, since no communicator may hold two of the stages that share a GPU. One more joins it with
/// its peers in the other replicas. Any thread may call it.
class GpuLinks {
 public:
  /// In place of a peer.
  static constexpr int replicas = -1;

  using OnLost = std::function<void(uint64_t epoch, const Watchdog::Stall& stall)>;

  /// `on_lost` hears of a link that has failed or stalled, whose peer may be `replicas`.
  GpuLinks(Device device, int stage, double patience, OnLost on_lost)
      : device_(device), stage_(stage), watchdog_(patience), on_lost_(std::move(on_lost)) {}

  /// Null until it is opened.
  std::shared_ptr<Communicator> find(int peer) const;
  /// Blocks until `peer` has opened it too. Throws if `epoch` has ended, or ends meanwhile.
  std::shared_ptr<Communicator> open(uint64_t epoch, int peer, const std::string& id) {
    return join(epoch, peer, id, 1 - rank_of(peer), 2);
  }
  std::shared_ptr<Communicator> open_replicas(uint64_t epoch, const std::string& id, int rank,
                                              int ranks) {
    return join(epoch, replicas, id, rank, ranks);
  }
  /// Which of the two ranks `peer` is.
  int rank_of(int peer) const { return peer > stage_ ? 1 : 0; }

  /// Calls `issue`, which opens a link if need be and launches one exchange on the current stream.
  /// The watchdog follows that exchange until it is done.
  void run_watched(uint64_t epoch, const Watchdog::Exchange& exchange,
                   const std::function<void()>& issue);
  Watchdog& watchdog() { return watchdog_; }
  /// Looks for a link that is lost.
  void check(uint64_t epoch, double now);

  /// Aborts them all, since a transfer of an epoch that has ended may never be matched.
  void abort_before(uint64_t epoch);

 private:
  std::shared_ptr<Communicator> join(uint64_t epoch, int peer, const std::string& id, int rank,
                                     int ranks);
  void check_transports(uint64_t epoch) const;

  Device device_;
  int stage_;
  mutable std::mutex mutex_;
  uint64_t oldest_epoch_ = 0;
  std::map<int, std::shared_ptr<Communicator>> by_peer_;
  Watchdog watchdog_;
  OnLost on_lost_;
};

}  // namespace troupe::pipeline
