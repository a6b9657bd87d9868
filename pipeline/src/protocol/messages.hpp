#pragma once

// Everything that the actors of a pipeline send each other between nodes. Those about the state
// that nodes keep are in state_messages.hpp.
//
// Each deployment begins an epoch, and so does each failed pass. A message carries its epoch, so
// that whatever is still on its way from an earlier epoch is dropped where it arrives. The driver's
// commands to a stage need none, since they arrive in order.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "protocol/job.hpp"
#include "protocol/state.hpp"
#include "protocol/transfer_order.hpp"
#include "protocol/version.hpp"
#include "troupe/actors/caf/exchange.hpp"

namespace troupe::pipeline {

/// The name of the actor, one on every node, that starts and stops stages there.
inline constexpr auto host_name = "pipeline.host";

// -- Driver to host ------------------------------------------------------------------------------

/// Try to reach these nodes. Answered by `Probed`.
struct Probe {
  Address driver;
  uint64_t id = 0;
  std::vector<Cluster::Worker> targets;
  TROUPE_MESSAGE("pipeline.probe", driver, id, targets)
};

/// Measure the speed and the free memory that a stage would have. Answered by `Surveyed`.
struct Survey {
  Address driver;
  uint64_t epoch = 0;
  int stage = 0;
  int threads = 0;
  int stages_on_host = 1;
  Device device;
  /// Unless this is `error`, `device` is only a preference, and the node takes a GPU that is not
  /// among `taken_gpus`. This says what it does if it sees none.
  enum class Fallback : uint8_t { error, shared_gpu, cpu } fallback = Fallback::error;
  std::vector<std::string> taken_gpus;  ///< UUIDs.
  bool times_products = true;
  std::optional<Cluster::Worker> neighbour;  ///< Measure the link to it too.
  TROUPE_MESSAGE("pipeline.survey", driver, epoch, stage, threads, stages_on_host, device, fallback,
                 taken_gpus, times_products, neighbour)
};

/// Answered by `Done`, once the stage is built.
struct Start {
  Job job;
  int stage = 0;
  TROUPE_MESSAGE("pipeline.start", job, stage)
};

/// Answered by `Stopped` once the stage's memory is free, even if the stage never started.
struct Stop {
  Address driver;
  uint64_t epoch = 0;  ///< The job's first.
  int stage = 0;
  bool keeps_state = false;  ///< The stage leaves its state in its node's store.
  TROUPE_MESSAGE("pipeline.stop", driver, epoch, stage, keeps_state)
};

// -- Driver to stage. A stage carries these out in order. ----------------------------------------

struct Run {
  Pass pass;
  std::vector<Action> actions;
  std::vector<Transfer> transfers;
  TROUPE_MESSAGE("pipeline.run", pass, actions, transfers)
};

/// Sum the gradients of tied weights and of the replicas. Answered by `Measured`.
struct Measure {
  TROUPE_MESSAGE("pipeline.measure")
};

/// Ends a step, with or without an update. It needs no answer, so the next step can follow at once.
///
/// A driver may die with only some of these sent. So a stage that loses its driver passes its last
/// one on to the others, and each takes it unless it is past version `from` already.
struct Commit {
  bool apply = false;
  double grad_scale = 1;
  std::vector<double> rates;  ///< By parameter group.
  uint64_t from = 0, to = 0;  ///< Ids of versions.
  TROUPE_MESSAGE("pipeline.commit", apply, grad_scale, rates, from, to)
};

/// What the stage holds, now that it is loaded, is this version.
struct Label {
  Version version;
  TROUPE_MESSAGE("pipeline.label", version)
};

struct Assign {
  int tensor = 0;  ///< Its position in the inventory.
  Tensor value;
  std::string slot;  ///< As in `StateItem`.
  std::optional<int64_t> updates;
  int64_t first_row = 0;  ///< A large weight comes in pieces, a few rows at a time and in order.
  TROUPE_MESSAGE("pipeline.assign", tensor, value, slot, updates, first_row)
};

/// List your state, for `ReadChunk`. Answered by `Captured`. Nothing is copied, so the driver must
/// read a tensor before it sends a `Commit` or an `Assign` that changes it.
struct Capture {
  uint64_t snapshot = 0;
  TROUPE_MESSAGE("pipeline.capture", snapshot)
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

// -- Driver to stage, out of turn ----------------------------------------------------------------

/// Drop all work and begin this epoch. Answered by `Done`.
struct Reset {
  uint64_t epoch = 0;
  bool drop_gradients = false;
  TROUPE_MESSAGE("pipeline.reset", epoch, drop_gradients)
};

/// Answered by the `Chunk` with the same snapshot and number.
struct ReadChunk {
  uint64_t snapshot = 0;
  size_t number = 0;
  size_t item = 0;               ///< Its position in the stage's `Captured`.
  int64_t first = 0, count = 0;  ///< In elements.
  TROUPE_MESSAGE("pipeline.read_chunk", snapshot, number, item, first, count)
};

/// Write these items of a snapshot to a file that the driver has made, if you can open it. Answered
/// by `ShardWritten`.
struct WriteShard {
  uint64_t snapshot = 0;
  std::string path;
  std::vector<size_t> items;  ///< Positions in the stage's `Captured`, in the file's order.
  size_t unfrozen = 0;        ///< How many of the first hold back the next update.
  TROUPE_MESSAGE("pipeline.write_shard", snapshot, path, items, unfrozen)
};

/// For `troupe status`.
struct Progress {
  JobProgress progress;
  TROUPE_MESSAGE("pipeline.progress", progress)
};

/// Answered by `Time`.
struct AskTime {
  double asked = 0;  ///< On the driver's clock.
  TROUPE_MESSAGE("pipeline.ask_time", asked)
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
  Tensors tensors;  ///< One per tensor of the batch; undefined where there is no gradient.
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

/// Announces a message whose tensors follow from GPU to GPU, over a communicator.
struct TransferHeader {
  struct Item {
    DType dtype = DType::f32;
    Shape shape;
    bool requires_grad = false;
    TROUPE_FIELDS(dtype, shape, requires_grad)
  };

  Transfer transfer;
  Address to;
  TensorMessage message;                   ///< Its tensors are undefined.
  std::vector<std::optional<Item>> items;  ///< What those tensors were.
  std::string new_link;  ///< The communicator's id, in the first transfer between the two stages.
  TROUPE_MESSAGE("pipeline.transfer_header", transfer, to, message, items, new_link)
};

/// How many exchanges over a communicator the sender has started with the receiver in this epoch.
struct ExchangesStarted {
  uint64_t epoch = 0;
  int stage = 0;
  uint64_t count = 0;
  TROUPE_MESSAGE("pipeline.exchanges_started", epoch, stage, count)
};

// -- To the driver -------------------------------------------------------------------------------

struct Probed {
  uint64_t id = 0;
  std::vector<NodeId> reached;
  bool busy = false;  ///< The node serves another driver.
  TROUPE_MESSAGE("pipeline.probed", id, reached, busy)
};

struct Surveyed {
  uint64_t epoch = 0;
  int stage = 0;
  double flops = 0;                ///< Per second; 0 unless it has timed products.
  int64_t free_bytes = INT64_MAX;  ///< Of the device.
  int64_t host_bytes = INT64_MAX;  ///< Free on its machine.
  int64_t kept_bytes = 0;          ///< Of host memory, which the node would free or reuse.
  Device device;
  std::string gpu;  ///< Its UUID.
  std::optional<LinkSpeed> link;
  std::string link_domain;
  TROUPE_MESSAGE("pipeline.surveyed", epoch, stage, flops, free_bytes, host_bytes, kept_bytes,
                 device, gpu, link, link_domain)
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
  int stage = 0;
  double asked = 0;
  double seconds = 0;  ///< On the stage's clock.
  TROUPE_MESSAGE("pipeline.time", epoch, stage, asked, seconds)
};

struct Fetched {
  uint64_t epoch = 0;
  Tensor value;
  TROUPE_MESSAGE("pipeline.fetched", epoch, value)
};

struct Captured {
  uint64_t snapshot = 0;
  int stage = 0;
  std::vector<StateItem> items;
  TROUPE_MESSAGE("pipeline.captured", snapshot, stage, items)
};

struct Chunk {
  uint64_t snapshot = 0;
  size_t number = 0;
  Tensor elements;
  TROUPE_MESSAGE("pipeline.chunk", snapshot, number, elements)
};

struct ShardWritten {
  enum class Result : uint8_t {
    unseen,  ///< The stage does not share the folder, and has read nothing.
    read,    ///< The next update may go ahead. One of the next two follows.
    synced,
    failed,
  };

  uint64_t snapshot = 0;
  int stage = 0;
  Result result = Result::unseen;
  std::vector<std::string> checksums;  ///< By item, once it is synced.
  std::string cause;
  TROUPE_MESSAGE("pipeline.shard_written", snapshot, stage, result, checksums, cause)
};

struct Stopped {
  uint64_t epoch = 0;
  int stage = 0;
  TROUPE_MESSAGE("pipeline.stopped", epoch, stage)
};

/// A stage cannot reach another stage's node. That node may be dead, or only the link cut.
struct PeerLost {
  uint64_t epoch = 0;
  int stage = 0;
  NodeId peer = 0;
  std::string cause;
  /// Only the link between the GPUs. Each epoch makes that anew, and ends it for the peer too.
  bool is_of_gpus = false;
  TROUPE_MESSAGE("pipeline.peer_lost", epoch, stage, peer, cause, is_of_gpus)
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
