#pragma once

#include <deque>
#include <map>
#include <set>

#include "rpc/calls/runtime.hpp"
#include "rpc/protocol/group_messages.hpp"

namespace troupe::rpc {

/// `barrier` and `join`. The live worker of the lowest rank *leads* both.
///
/// Once all workers have joined, the leader sends waves, which each worker answers when it is at
/// rest. If two waves in a row find the same workers, and none began any work in between, then all
/// were at rest at one moment, and no message was in flight. Every worker then says goodbye to
/// every other, so that none takes the closing of a link for a loss.
///
/// Only the agent calls it.
class Termination {
 public:
  struct Hooks {
    /// Whether a worker is on its way, which the end must wait for.
    std::function<bool()> expects_workers;
    /// All the work is done.
    std::function<void()> on_ending;
  };

  Termination(Runtime& runtime, Hooks hooks) : runtime_(&runtime), hooks_(std::move(hooks)) {}

  void barrier(const AnyPromise& passed);
  void join();
  Future<JobOutcome> outcome() const { return outcome_.future(); }
  bool is_ending() const { return is_ending_; }
  /// Ends without the others.
  void end_alone();

  /// Passes it on to the leader.
  void report(const TreeNews& news) const { runtime_->mail.send(leader_, news); }

  void receive(const Arrival& arrival);
  void receive(const TreeNews& news);
  void receive(const EndBarrier& end);
  void receive(const AwaitRest& wave);
  void receive(const AtRest& report);
  void receive(const Goodbye& goodbye);
  void on_change(const Worker& worker);
  /// While it is ending, a lost link is as good as a goodbye.
  void note_gone(WorkerId worker);
  /// The leader's next step, if there is one.
  void advance();

 private:
  std::vector<Member> live_members() const;
  void end_barrier(const std::vector<Member>& live);
  void start_wave();
  void say_goodbye(const JobOutcome& outcome);
  JobOutcome judge() const;
  void explain_after(Duration delay);
  void explain();

  Runtime* runtime_;
  Hooks hooks_;
  WorkerId leader_ = 0;
  std::deque<AnyPromise> barriers_;
  bool has_joined_ = false, is_ending_ = false;
  std::set<WorkerId> awaited_goodbyes_;
  JobOutcome verdict_;
  Promise<JobOutcome> outcome_;

  // On the leader.
  std::map<WorkerId, int> at_barrier_;
  std::set<WorkerId> joined_;
  Id wave_ = 0;  // 0 while there is none.
  size_t wave_size_ = 0;
  int waves_ = 0;
  std::map<WorkerId, int64_t> work_, work_before_;
  bool has_trees_ = false;
  std::set<WorkerId> roots_;  // The workers with trees that nothing would restart.
  std::vector<std::string> failures_;
};

}  // namespace troupe::rpc
