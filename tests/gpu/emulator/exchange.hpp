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
  uint64_t launched = 0;  ///< Sends to it and receives from it.
};

struct Rank {
  std::string name;
  int index = 0, device = 0;
  Channel listener;
  std::vector<Channel> strangers;
  std::vector<Peer> peers;
  std::list<Exchange*> launched;  ///< And not yet finished.
  bool aborted = false;
  bool is_broken = false;  ///< See `broken_transfer`.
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
  uint64_t position = 0;  ///< On its stream.
  uint64_t id = 0;        ///< Zero until it starts.
  bool is_broken = false;
  int polls = 0;
};

std::shared_ptr<Rank> new_rank(const std::string& name, int index, int ranks);

/// Tells whether every other rank has said hello.
bool meet_peers(Rank& rank);

/// For a call that allocates, frees or loads a kernel. With peer access, such a call may wait for
/// the kernels of the process's other GPUs. It fails if one of those waits in turn for a launch
/// that the current GPU has yet to make.
void expect_may_block(std::string_view call);

/// Communicators that share a GPU must run in one order on all ranks. This fails if another one
/// still waits on the stream's GPU, and nothing orders the stream after it.
void expect_one_order(const CUstream_st& stream);

/// For an exchange at the head of its stream. Tells whether it has finished.
bool make_progress(Exchange& exchange);

}  // namespace troupe::emulator
