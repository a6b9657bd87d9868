#pragma once

// How a run's state moves between stages, nodes and deployments.
//
// Each node has a *store* for each run, which holds tensors by `StateKey` and outlives the stages.
// A stage lends its tensors to the store, and leaves them there when it stops. Stores send each
// other tensors. A new stage adopts its own from its node's store, or from that node's cache.
//
//     stage ── lend ─▶ store ══ send ══▶ store ── adopt ─▶ stage
//                        ⇅                 ⇅
//                      cache             cache       (frozen weights, on disk)

#include "protocol/messages.hpp"

namespace troupe::pipeline {

/// The name of the actor, one on every node, that owns the stores there.
inline constexpr auto keeper_name = "pipeline.keeper";

// -- Driver to host, which passes them on once the run's earlier stages have left their state ----

/// Makes the run's store this driver's, calls off earlier transfers, and frees the stores of runs
/// that have no driver. Answered by `StateListed`.
struct ListState {
  Address driver;
  uint64_t id = 0;
  uint64_t run = 0;
  std::vector<StateKey> cacheable;  ///< Frozen weights whose origins are checksums.
  bool wants_versions = false;
  TROUPE_MESSAGE("pipeline.list_state", driver, id, run, cacheable, wants_versions)
};

/// The driver needs the store no more. With `keeps_state`, it waits for the run to be resumed.
struct ReleaseState {
  Address driver;
  uint64_t run = 0;
  bool keeps_state = false;
  TROUPE_MESSAGE("pipeline.release_state", driver, run, keeps_state)
};

// -- Driver to keeper ----------------------------------------------------------------------------

/// Free all but these tensors, and those that a transfer with a later id has brought.
struct RetainState {
  uint64_t run = 0;
  uint64_t id = 0;
  std::vector<StateKey> keys;
  std::vector<uint64_t> versions;
  TROUPE_MESSAGE("pipeline.retain_state", run, id, keys, versions)
};

/// Copy these tensors to another node's store. Answered by `StateSent`.
struct SendState {
  Address driver;
  uint64_t run = 0;
  uint64_t id = 0;
  Cluster::Worker to;  ///< Without a port, it is not dialled.
  std::vector<StateKey> keys;
  int64_t piece_bytes = 1 << 20;  ///< Whatever else uses the link may wait for a few such pieces.
  TROUPE_MESSAGE("pipeline.send_state", driver, run, id, to, keys, piece_bytes)
};

/// Give these tensors to a stage on this node, which answers with `Filled`.
struct AdoptState {
  uint64_t run = 0;
  std::string stage;  ///< Its actor's name.
  std::vector<StateKey> keys;
  TROUPE_MESSAGE("pipeline.adopt_state", run, stage, keys)
};

// -- Driver to stage, in order -------------------------------------------------------------------

/// Put these tensors into the store, and then pass `send` on to it.
struct LendState {
  std::vector<StateKey> keys;
  std::optional<SendState> send;
  TROUPE_MESSAGE("pipeline.lend_state", keys, send)
};

/// Read these items from a checkpoint, if you see its folder. Answered by `Filled`.
struct ReadFiles {
  struct Entry {
    int tensor = 0;
    StateItem item;
    FileSpan span;
    TROUPE_FIELDS(tensor, item, span)
  };

  std::vector<Entry> entries;
  TROUPE_MESSAGE("pipeline.read_files", entries)
};

// -- To the driver -------------------------------------------------------------------------------

struct StateListed {
  uint64_t id = 0;
  NodeId node = 0;
  std::vector<StateKey> in_memory, cached;
  std::vector<Version> versions;  ///< That the tensors in memory belong to.
  TROUPE_MESSAGE("pipeline.state_listed", id, node, in_memory, cached, versions)
};

struct StateSent {
  uint64_t id = 0;
  int64_t bytes = 0;
  std::vector<StateKey> missing;  ///< The sender does not have them after all.
  std::string failure;            ///< If there is one, any tensor may have failed to arrive.
  TROUPE_MESSAGE("pipeline.state_sent", id, bytes, missing, failure)
};

struct Filled {
  uint64_t epoch = 0;
  int stage = 0;
  std::vector<int> missing;  ///< The tensors that could not be had.
  TROUPE_MESSAGE("pipeline.filled", epoch, stage, missing)
};

}  // namespace troupe::pipeline
