#pragma once

// What workers send each other about the group.

#include "rpc/protocol/messages.hpp"

namespace troupe::rpc {

// -- Between rank 0 and each worker; see `Coordinator` -------------------------------------------

struct Enlist {
  static constexpr int any_rank = -1;

  Member member;
  int world_size = 0;
  TROUPE_MESSAGE("rpc.enlist", member, world_size)
};

struct Dismissal {
  std::string objection;
  bool is_input_error = false;  ///< A setting is wrong, rather than a worker out of reach.
  TROUPE_MESSAGE("rpc.dismissal", objection, is_input_error)
};

/// Asks a worker to link to each of `targets`.
struct LinkProbe {
  uint64_t id = 0;
  std::vector<Member> targets;
  TROUPE_MESSAGE("rpc.link_probe", id, targets)
};

struct LinkReport {
  uint64_t id = 0;
  std::vector<NodeId> reached;
  std::string failure;  ///< Why one of the others was not reached.
  TROUPE_MESSAGE("rpc.link_report", id, reached, failure)
};

struct LinkLost {
  WorkerId from = 0, to = 0;
  TROUPE_MESSAGE("rpc.link_lost", from, to)
};

/// Each version is sent twice: when it is made, and once every live worker has confirmed it.
struct Roster {
  uint64_t version = 0;
  std::vector<Member> members;  ///< By rank.
  bool is_agreed = false;
  bool is_traced = false;
  TROUPE_MESSAGE("rpc.roster", version, members, is_agreed, is_traced)
};

struct RosterConfirmed {
  uint64_t version = 0;
  WorkerId worker = 0;
  TROUPE_MESSAGE("rpc.roster_confirmed", version, worker)
};

/// The last message of a worker that was removed. Without it, the end of its links is a loss.
struct Departure {
  NodeId node = 0;
  TROUPE_MESSAGE("rpc.departure", node)
};

// -- Between the live worker of the lowest rank and each worker; see `Termination` ---------------

/// The sender has called `barrier` or `join`.
struct Arrival {
  WorkerId worker = 0;
  bool is_at_join = false;
  TROUPE_MESSAGE("rpc.arrival", worker, is_at_join)
};

struct EndBarrier {
  std::string failure;
  TROUPE_MESSAGE("rpc.end_barrier", failure)
};

/// Answered by `AtRest`, once the worker is.
struct AwaitRest {
  Id wave = 0;
  TROUPE_MESSAGE("rpc.await_rest", wave)
};

struct AtRest {
  Id wave = 0;
  WorkerId worker = 0;
  int64_t work = 0;  ///< How much work the sender has begun so far.
  TROUPE_MESSAGE("rpc.at_rest", wave, worker, work)
};

/// The sender has started a supervision tree; or with a `failure`, that tree has given up.
struct TreeNews {
  WorkerId worker = 0;
  bool is_owned = false;  ///< By an actor, whose own supervisor may restart it.
  std::string failure;
  TROUPE_MESSAGE("rpc.tree_news", worker, is_owned, failure)
};

/// What the job has not recovered from.
struct JobOutcome {
  std::vector<Worker> losses;
  std::vector<std::string> failures;
  TROUPE_FIELDS(losses, failures)
};

/// Each worker's last message to each other one.
struct Goodbye {
  WorkerId worker = 0;
  JobOutcome outcome;
  TROUPE_MESSAGE("rpc.goodbye", worker, outcome)
};

}  // namespace troupe::rpc
