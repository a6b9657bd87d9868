#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include <caf/scoped_actor.hpp>

#include "rpc/group/placement.hpp"
#include "rpc/protocol/messages.hpp"

namespace troupe::rpc {

/// The collective operations of the workers: the rendezvous, barriers, and shutdown. Its actor is a
/// blocking one on the caller's thread, so each operation is straight-line code. One thread at a
/// time may call it.
class Assembly {
 public:
  explicit Assembly(Node& node);

  /// The rendezvous on rank 0: waits for the other workers, and sends them the list of members.
  /// `check` is called now and then, and throws if a worker can no longer arrive.
  std::vector<Member> convene(const Member& self, int world_size, Duration limit,
                              const std::function<void()>& check);
  /// The rendezvous on every other rank.
  std::vector<Member> enlist(const Member& self, const Placement& place, Duration limit);
  /// Links this worker to every other.
  void link(const std::vector<Member>& members, int rank);

  void barrier();
  /// Returns once all workers have called it, and all are idle at the same moment. `await_rest`
  /// blocks until this worker is idle, and returns how much work it has begun so far. The result
  /// has the cause for each rank that was lost.
  std::map<int, std::string> adjourn(const std::function<int64_t()>& await_rest);

 private:
  using Clock = std::chrono::steady_clock;

  /// Takes in one message, or none if the deadline comes first.
  void receive(std::optional<Clock::time_point> deadline = {});
  void watch(NodeId node);
  /// Tells the workers that have arrived why the rendezvous has failed, and throws.
  [[noreturn]] void dismiss(const std::vector<NodeId>& nodes, const Roster& roster);
  void send_report(std::span<const Member> to, const Report& report);
  /// One report from each member that is not lost, by rank.
  std::map<int, Report> collect_reports(std::span<const Member> from);
  /// Sends `report` to all workers, and collects theirs.
  std::map<int, Report> exchange_reports(const Report& report);

  Exchange* exchange_;
  caf::scoped_actor self_;
  std::vector<Member> members_;
  int rank_ = 0;

  // What has come in.
  std::deque<Enlist> enlistments_;
  std::optional<Roster> roster_;
  std::map<int, std::deque<Report>> reports_;
  std::map<NodeId, std::string> lost_;
};

}  // namespace troupe::rpc
