#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/node.hpp"

namespace troupe {

/// What a driver tells its nodes about the whole job, about once a second.
struct JobProgress {
  int64_t step = 0;
  int joins = 0;      ///< Nodes that have joined or returned.
  int moves = 0;      ///< Times that layers have changed nodes, after a failure too.
  std::string limit;  ///< What limits the speed; empty until that is known.

  TROUPE_FIELDS(step, joins, moves, limit)
};

/// A stage that a node runs.
struct ActiveJob {
  std::string model;
  int stage = 0;
  int stages = 0;  ///< Of the whole job.
  NodeId driver = 0;
  std::string owner;   ///< Who runs the driver: "ada@lab3 (process 4242)".
  double seconds = 0;  ///< Since it began.
  JobProgress progress;

  TROUPE_FIELDS(model, stage, stages, driver, owner, seconds, progress)
};

/// A job's state in a node's memory, outside any stage.
struct KeptState {
  NodeId driver = 0;  ///< 0 once the driver is gone, while the state waits to be resumed.
  int64_t step = 0;
  int64_t bytes = 0;

  TROUPE_FIELDS(driver, step, bytes)
};

/// The bytes of messages and tensors that have crossed a link since it began.
struct LinkTraffic {
  NodeId node = 0;   ///< At the other end.
  std::string peer;  ///< Who runs that node, as `ActiveJob::owner`.
  int64_t sent = 0, received = 0;

  TROUPE_FIELDS(node, peer, sent, received)
};

/// "stage 0 of 2 of the model 'gpt2', for ada@lab3 (process 4242), since 3 min ago"
std::string to_string(const ActiveJob& job);

/// A user's actor on an RPC worker.
struct ActorStatus {
  std::string name, type;
  uint64_t id = 0;                  ///< Unique among all workers; a restart gives a new one.
  uint64_t parent = 0;              ///< The id of its supervisor or parent, or 0.
  std::string state;                ///< "idle", "busy", "paused", "starting" or "restarting".
  int64_t messages = 0, bytes = 0;  ///< What waits in its mailbox.
  int restarts = 0;

  TROUPE_FIELDS(name, type, id, parent, state, messages, bytes, restarts)
};

/// A node's part in a group of RPC workers.
struct WorkerReport {
  /// A report lists no more actors than this: parents first, and then the fullest mailboxes.
  static constexpr size_t most_actors = 1000;

  std::string name;
  HostPort address;
  int restarts = 0;
  std::vector<HostPort> group;  ///< The addresses of all the workers, lost ones too.
  int64_t actor_count = 0;
  std::vector<ActorStatus> actors;

  TROUPE_FIELDS(name, address, restarts, group, actor_count, actors)
};

/// What a node says of itself. Memory is the host's.
struct NodeReport {
  double uptime_seconds = 0;
  int threads = 0;
  int64_t resident_bytes = 0;
  int64_t available_bytes = 0;  ///< What the machine could give it besides.
  std::vector<ActiveJob> active_jobs;
  std::vector<KeptState> kept;
  std::vector<LinkTraffic> links;
  std::optional<WorkerReport> worker;

  TROUPE_FIELDS(uptime_seconds, threads, resident_bytes, available_bytes, active_jobs, kept, links,
                worker)
};

/// What `troupe status` shows of one node.
struct NodeStatus {
  enum class Health : uint8_t { up, other_program, unreachable };

  HostPort address;
  Health health = Health::unreachable;
  std::string problem;  ///< Why it is not up.
  std::string version;  ///< Empty if it is unreachable.
  /// Missing if it is unreachable, or speaks another protocol.
  std::optional<NodeReport> report;
};

/// Asks all the nodes at once, within the patience. It makes no link, and disturbs no job. Any
/// thread may call it. What is wrong with a node is in its result; credentials that cannot be read
/// are an `InputError`.
std::vector<NodeStatus> ask_nodes(const std::vector<HostPort>& nodes,
                                  const NodeOptions& options = {});

}  // namespace troupe
