#pragma once

// Everything that the actors of a pipeline send each other between nodes.
//
// A failure ends an epoch. What stages send carries theirs, so that anything still on its way from
// an earlier one is dropped where it arrives. The coordinator's commands arrive in order anyway.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "protocol/job.hpp"
#include "protocol/state.hpp"
#include "protocol/transfer_order.hpp"
#include "troupe/actors/caf/exchange.hpp"

namespace troupe::pipeline {

// -- Coordinator to host -------------------------------------------------------------------------

/// Answered by `Surveyed`.
struct Survey {
  Address coordinator;
  int stage = 0;
  int threads = 0;
  Device device;
  bool wraps = false;  ///< A number past the machine's last GPU starts again at its first.
  TROUPE_MESSAGE("pipeline.survey", coordinator, stage, threads, device, wraps)
};

/// Answered by `Done`, once the stage is built.
struct Start {
  Job job;
  int stage = 0;
  TROUPE_MESSAGE("pipeline.start", job, stage)
};

// -- Coordinator to stage. A stage carries these out in order. -----------------------------------

struct Run {
  Pass pass;
  std::vector<Action> actions;
  std::vector<Transfer> transfers;
  TROUPE_MESSAGE("pipeline.run", pass, actions, transfers)
};

/// Sum the gradients of tied weights with the other stages. Answered by `Measured`.
struct Measure {
  TROUPE_MESSAGE("pipeline.measure")
};

/// Ends a step, one way or the other. It needs no answer, so the next step can follow at once.
struct Commit {
  bool apply = false;
  double grad_scale = 1;
  std::vector<double> rates;  ///< By parameter group.
  TROUPE_MESSAGE("pipeline.commit", apply, grad_scale, rates)
};

struct Assign {
  int tensor = 0;  ///< Its position in the inventory.
  Tensor value;
  std::string slot;  ///< As in `StateItem`.
  std::optional<int64_t> updates;
  TROUPE_MESSAGE("pipeline.assign", tensor, value, slot, updates)
};

/// Take a snapshot for this reader. Answered by `Captured`, to the reader.
struct Capture {
  Address reader;
  TROUPE_MESSAGE("pipeline.capture", reader)
};

/// The reader needs its snapshot no more.
struct Release {
  Address reader;
  TROUPE_MESSAGE("pipeline.release", reader)
};

/// Answered by `Fetched`.
struct Fetch {
  int tensor = 0;
  TROUPE_MESSAGE("pipeline.fetch", tensor)
};

/// Answered by `Done`.
struct Sync {
  TROUPE_MESSAGE("pipeline.sync")
};

/// No backward pass will come for this forward pass.
struct Forget {
  Pass pass;
  TROUPE_MESSAGE("pipeline.forget", pass)
};

// -- Coordinator to stage, out of turn -----------------------------------------------------------

/// Drop all work and begin this epoch. Answered by `Done`.
struct Reset {
  uint64_t epoch = 0;
  bool drop_gradients = false;
  TROUPE_MESSAGE("pipeline.reset", epoch, drop_gradients)
};

/// Answered by `Fetched` or `Failure`, to the reader.
struct ReadChunk {
  Address reader;
  size_t item = 0;
  int64_t first = 0, count = 0;  ///< In elements.
  TROUPE_MESSAGE("pipeline.read_chunk", reader, item, first, count)
};

/// Answered by `Time`.
struct AskTime {
  TROUPE_MESSAGE("pipeline.ask_time")
};

/// Answered by `Stopped`, once the stage's memory is free.
struct Stop {
  TROUPE_MESSAGE("pipeline.stop")
};

// -- Along the wires, and between stages ---------------------------------------------------------

/// When a GPU will have written a message's tensors. It never leaves the process.
using Ready = std::optional<Event>;

struct Activations {
  Pass pass;
  int microbatch = 0;
  WireId wire = 0;
  Batch batch;
  double sent = 0;  ///< On the sender's clock.
  Ready ready;
  TROUPE_MESSAGE("pipeline.activations", pass, microbatch, wire, batch, sent)
};

struct Gradients {
  Pass pass;
  int microbatch = 0;
  WireId wire = 0;
  Tensors tensors;  ///< One per tensor of the batch; undefined where there is none.
  double sent = 0;
  Ready ready;
  TROUPE_MESSAGE("pipeline.gradients", pass, microbatch, wire, tensors, sent)
};

struct TiedGradient {
  uint64_t epoch = 0;
  TiedTerm term;
  Ready ready;
  TROUPE_MESSAGE("pipeline.tied_gradient", epoch, term)
};

using TensorMessage = std::variant<Activations, Gradients, TiedGradient>;

/// From port to port: a message whose tensors come over a communicator.
struct TransferHeader {
  struct Item {
    DType dtype = DType::f32;
    Shape shape;
    bool marked = false;  ///< It requires a gradient.
    TROUPE_FIELDS(dtype, shape, marked)
  };

  Transfer transfer;
  Address to;
  TensorMessage message;                   ///< Its tensors are undefined.
  std::vector<std::optional<Item>> items;  ///< What they were.
  std::string new_link;  ///< The communicator's id, in the first transfer between the two stages.
  TROUPE_MESSAGE("pipeline.transfer_header", transfer, to, message, items, new_link)
};

// -- To the coordinator --------------------------------------------------------------------------

struct Surveyed {
  uint64_t epoch = 0;
  int stage = 0;
  Capacity capacity;
  Device device;
  std::string uuid;
  TROUPE_MESSAGE("pipeline.surveyed", epoch, stage, capacity, device, uuid)
};

struct Done {
  uint64_t epoch = 0;
  int stage = 0;
  MemoryStats memory;
  TROUPE_MESSAGE("pipeline.done", epoch, stage, memory.in_use, memory.peak, memory.cached)
};

struct Measured {
  uint64_t epoch = 0;
  int stage = 0;
  std::vector<SquaredNorm> norms;
  StageProfile profile;
  TROUPE_MESSAGE("pipeline.measured", epoch, stage, norms, profile)
};

struct Time {
  uint64_t epoch = 0;
  double seconds = 0;
  TROUPE_MESSAGE("pipeline.time", epoch, seconds)
};

struct Fetched {
  uint64_t epoch = 0;
  Tensor value;
  TROUPE_MESSAGE("pipeline.fetched", epoch, value)
};

struct Captured {
  uint64_t epoch = 0;
  int stage = 0;
  std::vector<StateItem> items;
  TROUPE_MESSAGE("pipeline.captured", epoch, stage, items)
};

struct Stopped {
  int stage = 0;
  TROUPE_MESSAGE("pipeline.stopped", stage)
};

struct Failure {
  uint64_t epoch = 0;
  int stage = 0;
  std::string cause;
  bool fatal = false;  ///< The stage cannot go on, or its weights may be half updated.
  bool busy = false;   ///< The node serves another driver.
  TROUPE_MESSAGE("pipeline.failure", epoch, stage, cause, fatal, busy)
};

}  // namespace troupe::pipeline
