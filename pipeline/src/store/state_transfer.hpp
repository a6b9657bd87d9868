#pragma once

// Copying tensors from one node's store to another's, a few pieces at a time.

#include "protocol/state_messages.hpp"
#include "store/weight_cache.hpp"

namespace troupe::pipeline {

/// To a keeper, which answers with `PieceTaken`.
struct StatePiece {
  /// The next bytes of one tensor.
  struct Part {
    StateKey key;
    std::optional<MemoryLayout> layout;  ///< With the first part of each tensor.
    int64_t position = 0, bytes = 0;
    TROUPE_FIELDS(key, layout, position, bytes)
  };

  Address sender;
  std::string driver;  ///< The name of the driver that has asked for the transfer.
  uint64_t run = 0, transfer = 0;
  std::vector<Part> parts;
  Tensor bytes;  ///< Of the parts, end to end.
  TROUPE_MESSAGE("pipeline.state_piece", sender, driver, run, transfer, parts, bytes)
};

struct PieceTaken {
  std::string refusal;  ///< Ends the transfer.
  TROUPE_MESSAGE("pipeline.piece_taken", refusal)
};

/// Links to `worker` unless there is a link. Throws a `NodeError` if that fails.
void ensure_link(Node& node, const Cluster::Worker& worker);

/// Blocks until the other node has taken all of `tensors`, or refuses one, or is lost. A null one
/// is read from `cache`.
StateSent send_state(Exchange& exchange, const SendState& request, KeptTensors tensors,
                     const WeightCache& cache);

}  // namespace troupe::pipeline
