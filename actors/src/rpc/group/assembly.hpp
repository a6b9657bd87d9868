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

/// What all workers do together: meeting, waiting for each other, and parting. Its actor lives on
/// the caller's thread, so each of these reads as straight-line code. One thread at a time may call
/// it.
class Assembly {
 public:
  explicit Assembly(Node& node);

  /// On rank 0: waits for the others, and tells them who is who. `check` is called now and then,
  /// and throws if one can no longer come.
  std::vector<Member> convene(const Member& self, int world_size, Duration limit,
                              const std::function<void()>& check);
  /// On the others.
  std::vector<Member> enlist(const Member& self, const Placement& place, Duration limit);
  /// Links this worker to every other.
  void link(const std::vector<Member>& members, int rank);

  void barrier();
  /// Returns once all workers are here, and at rest together. `await_rest` blocks until this one
  /// is, and returns how much work it has begun. The result has the cause for each rank that was
  /// lost.
  std::map<int, std::string> adjourn(const std::function<int64_t()>& await_rest);

 private:
  using Clock = std::chrono::steady_clock;

  /// Takes in one message, or none if the deadline comes first.
  void receive(std::optional<Clock::time_point> deadline = {});
  void watch(NodeId node);
  /// Tells those who have come why they cannot stay, and throws.
  [[noreturn]] void dismiss(const std::vector<NodeId>& nodes, const Roster& roster);
  void send_report(std::span<const Member> to, const Report& report);
  /// One from each that is not lost, by rank.
  std::map<int, Report> collect_reports(std::span<const Member> from);
  /// Both of those, with all workers.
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
