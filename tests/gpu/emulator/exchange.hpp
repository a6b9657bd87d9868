#pragma once

// What lies under the emulated NCCL. Nothing is buffered: a send holds up its stream until the
// receive has started. A rank's exchanges also run in the order of their launches, on any streams.
//
// An exchange that stays blocked sends a probe to each rank that it waits for, which hands it on to
// those that it waits for in turn. A probe that comes back has found a deadlock (Chandy, Misra and
// Haas). A rank that has died just never answers, as between GPUs.

#include <array>
#include <list>

#include "channel.hpp"
#include "machine.hpp"

namespace troupe::emulator {

struct Peer {
  Channel channel;
  int device = -1;  ///< Until its hello.
  /// For the three kinds of message that operations wait for.
  std::array<uint64_t, 3> sent{}, received{}, expected{};
  std::array<std::deque<std::string>, 3> inbox;
};

struct Rank {
  std::string name;
  int index = 0, device = 0;
  Channel listener;
  std::vector<Channel> strangers;
  std::vector<Peer> peers;
  std::list<Exchange*> launched;  ///< And not yet finished.
  bool aborted = false;
};

struct Transfer {
  Message::Kind sends;
  int peer;  ///< Unused in an all-reduce.
  void* data;
  size_t bytes;
  /// Adds the second to the first.
  std::function<void(std::string&, const std::string&)> reduce;
};

/// The operations of one group.
struct Exchange {
  std::shared_ptr<Rank> rank;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> transfers;
  uint64_t id = 0;  ///< Zero until it starts.
  int polls = 0;
};

std::shared_ptr<Rank> new_rank(const std::string& name, int index, int ranks);

/// Tells whether every other rank has said hello.
bool meet_peers(Rank& rank);

/// For an exchange at the head of its stream. Tells whether it has finished.
bool make_progress(Exchange& exchange);

}  // namespace troupe::emulator
