#pragma once

// The driver's whole interface to the world: the events that it is fed, and the commands that it
// gives back. Reports and commands between nodes are in protocol/.

#include <variant>
#include <vector>

#include "checkpoint/disk_commands.hpp"
#include "events/operations.hpp"
#include "protocol/state_messages.hpp"
#include "troupe/tensor/random.hpp"

namespace troupe::pipeline {

template <class... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};

// -- Events --------------------------------------------------------------------------------------

/// A call of one of the pipe's methods. There is one at a time, and a `Reply` ends it.
struct Call {
  std::optional<Operation> operation;
  bool checkpoint = false;  ///< Reply only once the present state is on disk.
  bool close = false;       ///< Finish any checkpoint that is under way, and stop the stages.
  int signal = 0;           ///< If not 0, reply with `Interrupted`.
};

/// A signal has come during the call. It ends a recovery, but not a step.
struct Signalled {
  int signal = 0;
};

/// `fit` has begun with this loader, or without one, has ended.
struct LoaderChanged {
  std::optional<Facts> loader;
};

/// The answer to `Connect`: the node that now holds the place, if any does.
struct Connected {
  int place = 0;
  std::optional<Cluster::Worker> worker;
  std::string failure;
};

/// The places that the user wants the job on from now on. With a `problem`, they are as before.
struct NodesListed {
  std::vector<Cluster::Worker> places;
  std::string problem;
};

struct Tick {};

template <class... Reports>
struct EventsWith {
  using Any = std::variant<Call, DropForward, Signalled, LoaderChanged, Connected, NodesListed,
                           Tick, Written, ReadDone, Reports...>;
};

using DriverEvents = EventsWith<NodeLost, NodeLeaving, PeerLost, Failure, Probed, Surveyed, Done,
                                Activations, Gradients, Measured, Time, Fetched, Captured, Chunk,
                                ShardWritten, Stopped, StateListed, StateSent, Filled>;
using DriverEvent = DriverEvents::Any;

// -- Commands ------------------------------------------------------------------------------------

struct SendMessage {
  Address to;
  std::variant<Probe, Survey, Start, Stop, Run, Activations, Gradients, Measure, Commit, Assign,
               Capture, ReadChunk, Fetch, Sync, Forget, Reset, AskTime, Label, WriteShard, Progress,
               ListState, ReleaseState, RetainState, SendState, AdoptState, LendState, ReadFiles>
      message;
};

/// Dial a lost node's address once, or restart its process if it is local.
struct Connect {
  Cluster::Worker lost;
};

/// Feed a `Tick` at this time, or later.
struct Wake {
  double time = 0;
};

struct Reply {
  Outcome outcome;
  int64_t steps = 0;
  bool is_interrupted = false;
};

struct Deployed {
  Plan plan;
  Mesh mesh;
};

struct InService {
  std::vector<Cluster::Worker> workers;
};

/// Read the loader's batch for this step. Answered by `ReadDone`, and so is `ReadWeight`.
struct ReadBatch {
  uint64_t id = 0;
  int64_t step = 0;
};

struct ReadWeight {
  uint64_t id = 0;
  std::shared_ptr<const Weights> weights;
  std::string name;
  int64_t first_row = 0;  ///< The answer has the next piece, or all the rows.
};

/// For the caller's thread, where users' code runs. A `StepResult` is that of a replayed step.
using Notice =
    std::variant<Reply, Deployed, InService, PipeEvent, StepResult, ReadBatch, ReadWeight>;

using DriverCommand = std::variant<SendMessage, Connect, Wake, DiskCommand, Notice>;

/// What the driver's parts share: the time of the event in hand, and the commands that it causes.
struct Outbox {
  Address self;
  double now = 0;  ///< In seconds.
  std::vector<DriverCommand> commands;
  uint64_t last_id = 0;

  /// For an epoch, a probe, a snapshot or a read. Later ones are larger.
  uint64_t new_id() { return ++last_id; }
  /// Unlike those, it differs from every other driver's.
  uint64_t new_version_id() { return random_key({random_key(self.node, self.name), new_id()}); }
  void emit(DriverCommand command) { commands.push_back(std::move(command)); }
  void send(Address to, decltype(SendMessage::message) message) {
    emit(SendMessage{std::move(to), std::move(message)});
  }
  /// Asks for a `Tick` after so many seconds, and returns its time.
  double wake_in(double seconds) {
    emit(Wake{now + seconds});
    return now + seconds;
  }
};

}  // namespace troupe::pipeline
