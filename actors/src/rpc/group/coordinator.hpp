#pragma once

#include <functional>
#include <list>
#include <map>
#include <set>

#include "rpc/calls/runtime.hpp"
#include "rpc/protocol/group_messages.hpp"
#include "troupe/actors/membership.hpp"

namespace troupe::rpc {

/// Rank 0's part in the group: it decides who belongs. A newcomer goes through these steps, whether
/// it is there from the start, returns, or is added:
///
///     Enlist ─▶ waits for its rank to be free ─▶ is linked to all ─▶ Roster ─▶ agreed Roster
///
/// `Membership` has the links made and checked, and picks the largest set of workers that all reach
/// each other. A newcomer is admitted if that set has it and all the present members. When a link
/// between two members fails, the one that is not in the set is expelled. A newcomer serves nothing
/// before the roster is agreed, so no worker meets one that it has not heard of.
///
/// Only the agent calls it.
class Coordinator final : private Membership::Effects {
 public:
  /// `on_progress` is called when `expects_workers` may have changed.
  Coordinator(Runtime& runtime, const Member& self, int world_size, bool starts_others,
              std::function<void()> on_progress);

  void receive(const Enlist& enlist);
  void receive(const LinkReport& report);
  void receive(const LinkLost& report);
  void receive(const RosterConfirmed& confirmed);
  void lose(NodeId node, const std::string& cause);

  Future<Worker> add_worker();
  void remove_worker(int rank);
  void note_departure(int rank);
  /// Whether a worker that this one starts is on its way.
  bool expects_workers() const;
  /// Starts and admits no more workers.
  void stop();

 private:
  enum class Phase : uint8_t { gathering, linking, running, dismissing, stopped };

  /// A process that this one has started, until it is admitted.
  struct Start {
    Time deadline;
    std::optional<Promise<Worker>> admitted;
  };

  double time() const override;
  double wake_in(double seconds) override;
  void dial(const Cluster::Worker& lost) override;
  uint64_t probe(const Cluster::Worker& prober, Membership::Workers targets) override;

  void advance();
  void gather();
  void take_arrivals();
  std::string objection_to(const Enlist& newcomer) const;
  void accept(Member newcomer);
  void list_places();
  void resolve_cuts();
  void admit();
  void drop_member(Member& member, const std::string& cause);
  void publish();
  /// Ends the rendezvous for all the workers that have come.
  void dismiss(const Dismissal& dismissal);

  void start_process(int rank);
  void check_starts();
  void fail_start(int rank, const std::string& cause);
  bool may_restart(int rank) const;

  Runtime* runtime_;
  int world_size_;
  std::function<void()> on_progress_;
  Phase phase_ = Phase::gathering;
  Time deadline_;
  std::vector<Member> members_;       // By rank.
  std::list<Enlist> arrivals_;        // Their ranks are not free yet.
  std::map<int, Member> candidates_;  // They are being linked.
  Membership membership_;
  uint64_t probes_ = 0;

  uint64_t version_ = 0;
  std::set<WorkerId> unconfirmed_;
  std::vector<std::pair<Promise<Worker>, Worker>> unannounced_;
  /// Links that have been reported lost; and those whose ends are being checked for life.
  std::vector<LinkLost> reported_cuts_, checked_cuts_;

  std::map<int, int> restarts_left_;  // Of the ranks that this process starts.
  std::map<int, Start> starts_;
  bool is_checking_starts_ = false;
  std::set<NodeId> dismissed_;
  Dismissal dismissal_;
};

}  // namespace troupe::rpc
