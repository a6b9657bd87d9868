#pragma once

#include <functional>
#include <optional>

#include "rpc/group/coordinator.hpp"
#include "rpc/group/termination.hpp"

namespace troupe::rpc {

/// This worker's view of the group, from enlisting to the end. It keeps `Mail`'s list of workers,
/// and announces each change. A worker is lost here when the link to it ends, or when rank 0 says
/// so, and stays lost: only a new process can take its rank.
///
/// Only the agent calls it, except where that is said.
class Group {
 public:
  explicit Group(Runtime& runtime);

  /// The two ways to begin: as rank 0, and as any other worker, which is linked to rank 0.
  void convene(const Member& self, int world_size, bool starts_others);
  void enlist(const Enlist& enlist, NodeId coordinator, const HostPort& rendezvous);
  /// Ready once this worker belongs to the group. Any thread may call this.
  AnyFuture admitted() const { return admitted_.future(); }
  bool is_admitted() const { return is_admitted_; }
  /// Runs `task` once the worker is admitted. Tasks keep their order.
  void defer(std::function<void()> task);
  void stop();

  /// Null except on rank 0.
  Coordinator* coordinator() { return coordinator_ ? &*coordinator_ : nullptr; }
  Termination& termination() { return termination_; }

  void receive(const Enlist& enlist);
  void receive(const Dismissal& dismissal);
  void receive(const LinkProbe& probe);
  void receive(const Roster& roster);
  void receive(const NodeLost& lost);
  void receive(const Departure& departure);

 private:
  void take_member(Member member);
  void agree();
  void announce_newcomers();
  void lose(Member member, Worker::State state, const std::string& cause);
  /// After `remove_worker`.
  void retire();
  void depart_when_drained();
  void depart();

  Runtime* runtime_;
  NodeId coordinator_node_ = 0;
  std::optional<HostPort> rendezvous_;
  AnyPromise admitted_;
  bool has_roster_ = false, is_admitted_ = false, is_retiring_ = false;
  std::vector<std::function<void()>> deferred_;
  std::vector<Enlist> early_;      // They came as soon as the node listened.
  std::vector<Worker> newcomers_;  // They are announced once all workers know them.
  std::optional<Coordinator> coordinator_;
  Termination termination_;
};

}  // namespace troupe::rpc
