#include "rpc/group/group.hpp"

#include <algorithm>

#include "rpc/calls/calling.hpp"

namespace troupe::rpc {

Group::Group(Runtime& runtime)
    : runtime_(&runtime),
      termination_(runtime, {.expects_workers =
                                 [this] { return coordinator_ && coordinator_->expects_workers(); },
                             .on_ending =
                                 [this] {
                                   if (coordinator_) coordinator_->stop();
                                 }}) {}

void Group::convene(const Member& self, int world_size, bool starts_others) {
  coordinator_node_ = self.node;
  coordinator_.emplace(*runtime_, self, world_size, starts_others, [this] {
    if (is_admitted_) termination_.advance();
  });
  for (const Enlist& enlist : std::exchange(early_, {})) coordinator_->receive(enlist);
}

void Group::enlist(const Enlist& enlist, NodeId coordinator, const HostPort& rendezvous) {
  coordinator_node_ = coordinator;
  rendezvous_ = rendezvous;
  runtime_->platform->watch(coordinator);
  runtime_->mail.send_to_node(coordinator, enlist);
  // Rank 0 began to wait before this worker arrived, so its message about missing workers comes
  // before this deadline.
  const Duration limit = runtime_->options.startup;
  runtime_->timers.add(
      limit + std::chrono::seconds(1), [=, this, rank = enlist.member.worker.rank] {
        receive(Dismissal{fmt::format(
            "rank 0, at {}, did not admit {} within {} s: a live worker has that rank, or "
            "others are missing or out of reach",
            rendezvous, rank == Enlist::any_rank ? "this worker" : fmt::format("rank {}", rank),
            std::chrono::duration<double>(limit).count())});
      });
}

void Group::defer(std::function<void()> task) { deferred_.push_back(std::move(task)); }

void Group::stop() {
  admitted_.fail(std::make_exception_ptr(NodeError("RPC has ended on this worker")));
  deferred_.clear();
  if (coordinator_) coordinator_->stop();
  termination_.end_alone();
}

void Group::receive(const Enlist& enlist) {
  if (coordinator_) {
    coordinator_->receive(enlist);
    return;
  }
  if (!rendezvous_) {
    early_.push_back(enlist);
    return;
  }
  runtime_->mail.send_to_node(
      enlist.member.node,
      Dismissal{fmt::format("the rendezvous must be rank 0's address, which is {}", *rendezvous_),
                true});
}

void Group::receive(const Dismissal& dismissal) {
  admitted_.fail(dismissal.is_input_error
                     ? std::make_exception_ptr(InputError(dismissal.objection))
                     : std::make_exception_ptr(NodeError(dismissal.objection)));
}

void Group::receive(const LinkProbe& probe) {
  std::vector<Future<NodeId>> links;
  for (const Member& target : probe.targets) {
    const std::optional<Member> known = runtime_->mail.member_at(target.node);
    if (known && !known->worker.is_live()) continue;
    const AnyPromise linked;
    links.emplace_back(linked.future());
    const auto link = [platform = runtime_->platform, target, linked] {
      linked.follow([&] {
        platform->connect(target.node, target.worker.address);
        return ready(target.node);
      });
    };
    if (known || coordinator_) {
      linked.follow([&] { return ready(target.node); });
    } else {
      runtime_->executor.run(Executor::linking, link);
    }
  }
  settled({links.begin(), links.end()})
      .on_ready([worker = runtime_->shared_from_this(), to = coordinator_node_, id = probe.id,
                 links](const AnyFuture&) {
        LinkReport report{id};
        for (const Future<NodeId>& link : links) {
          try {
            report.reached.push_back(link.wait());
          } catch (...) {
            report.failure = current_error();
          }
        }
        worker->mail.send_to_node(to, std::move(report));
      });
}

void Group::receive(const Roster& roster) {
  if (termination_.is_ending() || (!is_admitted_ && admitted().is_ready())) return;
  if (roster.is_agreed) {
    agree();
    return;
  }
  if (!std::exchange(has_roster_, true)) {
    const NodeId own = runtime_->platform->node();
    runtime_->mail.take_id(std::ranges::find(roster.members, own, &Member::node)->id());
  }
  if (roster.is_traced) runtime_->tracer.turn_on();
  for (const Member& member : roster.members) take_member(member);
  runtime_->mail.send_to_node(coordinator_node_,
                              RosterConfirmed{roster.version, runtime_->mail.self()});
}

void Group::take_member(Member member) {
  Worker& worker = member.worker;
  if (worker.rank == 0 && rendezvous_) worker.address = *rendezvous_;
  const std::optional<Member> known = runtime_->mail.member(worker.rank);
  const bool was_live = known && known->node != 0 && known->worker.is_live();
  if (!known || known->node != member.node || known->node == 0) {
    if (was_live) lose(*known, Worker::State::lost, "it has been started again");
    runtime_->mail.update(member);
    if (!worker.is_live()) return;
    runtime_->platform->watch(member.node);
    if (is_admitted_) newcomers_.push_back(worker);
  } else if (was_live && !worker.is_live()) {
    lose(member, worker.state, worker.cause);
  } else if (was_live && worker.state != known->worker.state) {
    announce_newcomers();
    runtime_->mail.update(member);
    runtime_->announce(worker);
  }
}

void Group::agree() {
  announce_newcomers();
  if (!std::exchange(is_admitted_, true)) {
    admitted_.set({});
    for (const auto& task : std::exchange(deferred_, {})) task();
  }
  if (runtime_->self().state == Worker::State::leaving && !std::exchange(is_retiring_, true))
    retire();
}

void Group::announce_newcomers() {
  for (const Worker& worker : std::exchange(newcomers_, {})) {
    runtime_->announce(worker);
    termination_.on_change(worker);
  }
}

void Group::receive(const NodeLost& lost) {
  if (!is_admitted_ && lost.node == coordinator_node_) {
    receive(Dismissal{fmt::format("rank 0, at {}, was lost before all workers had come: {}",
                                  rendezvous_.value_or(HostPort()), lost.cause)});
    return;
  }
  const std::optional<Member> member = runtime_->mail.member_at(lost.node);
  if (termination_.is_ending()) {
    if (member) termination_.note_gone(member->id());
    return;
  }
  // The coordinator goes first, so that `join` knows whether the worker is to return.
  if (coordinator_) coordinator_->lose(lost.node, lost.cause);
  if (!member || !member->worker.is_live()) return;
  lose(*member, Worker::State::lost, lost.cause);
  if (!coordinator_) runtime_->mail.send(0, LinkLost{runtime_->mail.self(), member->id()});
}

void Group::receive(const Departure& departure) {
  const std::optional<Member> member = runtime_->mail.member_at(departure.node);
  if (termination_.is_ending() || !member || !member->worker.is_live()) return;
  if (coordinator_) coordinator_->note_departure(member->worker.rank);
  lose(*member, Worker::State::left, "");
}

void Group::lose(Member member, Worker::State state, const std::string& cause) {
  announce_newcomers();
  member.worker.state = state;
  member.worker.cause = cause;
  runtime_->mail.update(member);
  runtime_->platform->disconnect(member.node, "it no longer belongs to the group");
  runtime_->announce(member.worker);
  termination_.on_change(member.worker);
}

// The roster is agreed, so the others send nothing more to this worker's supervised actors.
void Group::retire() {
  runtime_->timers.add(runtime_->options.node.patience, [this] {
    runtime_->log(fmt::format("{} leaves with work unfinished, since --patience has run out",
                              runtime_->self().name));
    depart();
  });
  depart_when_drained();
}

void Group::depart_when_drained() {
  std::vector<AnyFuture> answers;
  for (const Member& member : runtime_->mail.members()) {
    if (!member.worker.is_live()) continue;
    answers.push_back(request(*runtime_, member.id(),
                              {"troupe.group.awaits", {runtime_->mail.self()}},
                              {.is_internal = true, .is_standing = true}));
  }
  settled(answers).on_ready([this, answers](const AnyFuture&) {
    const auto awaits = [](const AnyFuture& answer) {
      return !answer.error() && Future<bool>(answer).wait();
    };
    if (std::ranges::any_of(answers, awaits)) {
      runtime_->timers.add(Duration(5), [this] { depart_when_drained(); });
      return;
    }
    runtime_->activity->on_rest([this, worker = runtime_->weak_from_this()](int64_t) {
      if (const auto kept = worker.lock()) kept->run_on_agent([this] { depart(); });
    });
  });
}

void Group::depart() {
  if (termination_.is_ending()) return;
  runtime_->tracer.flush();
  for (const Member& member : runtime_->mail.members()) {
    runtime_->mail.send(member.id(), Departure{runtime_->platform->node()});
    runtime_->platform->disconnect(member.node, "this worker has left");
  }
  runtime_->stop();
  termination_.end_alone();
}

}  // namespace troupe::rpc
