#include "rpc/calls/calling.hpp"
#include "rpc/calls/serving.hpp"
#include "rpc/group/group.hpp"
#include "rpc/mailboxes/mailboxes.hpp"
#include "rpc/messaging/broadcasts.hpp"
#include "rpc/messaging/channels.hpp"
#include "rpc/worker/worker.hpp"

namespace troupe::rpc {
namespace {

// Messages that a worker takes only once it belongs to the group.

void take(Runtime& worker, Call& call) { serve(worker, std::move(call)); }
void take(Runtime& worker, const Deferred& notice) { worker.calls.make_room(notice.call); }
void take(Runtime& worker, const GpuRoute& route) { worker.gpu_routes.open(route); }
void take(Runtime& worker, const AddHold& add) { worker.objects.add_hold(add.token, add.holder); }
void take(Runtime& worker, const DropHold& drop) { worker.objects.drop_hold(drop.token); }
void take(Runtime& worker, const EnterContext& in) {
  worker.contexts.note_member(in.context, in.worker);
}
void take(Runtime& worker, const EndContext& end) { worker.contexts.end(end.context); }
void take(Runtime& worker, const TraceBatch& batch) { worker.tracer.write(batch); }
void take(Runtime& worker, Deliver& message) { worker.mailboxes->deliver(std::move(message)); }
void take(Runtime& worker, const Taken& taken) {
  worker.channels->note_taken(taken.channel, taken.through);
}
void take(Runtime& worker, const EndBroadcast& end) { worker.broadcasts->end(end.broadcast); }

// The channel hears first, so that it is at rest when the asker goes on.
void take(Runtime& worker, Reply& reply) {
  if (reply.is_refusal) worker.channels->note_refusal(reply.call, reply.failure.value());
  if (reply.channel != 0) worker.channels->note_taken(reply.channel, reply.call);
  take_reply(worker, std::move(reply));
}

void take(Runtime& worker, const Unanswered& notice) {
  worker.channels->note_taken(notice.channel, notice.call);
  fail_call(worker, notice.call,
            notice.is_absent ? std::make_exception_ptr(InputError(notice.text))
                             : std::make_exception_ptr(ActorError(notice.text)));
}

void take(Runtime& worker, const Withdraw& order) {
  if (const auto mailbox = worker.mailboxes->find(order.mailbox)) mailbox->withdraw(order.message);
}

void take(Runtime& worker, const CycleProbe& probe) {
  if (const auto mailbox = worker.mailboxes->find(probe.mailbox)) mailbox->receive(probe);
}

void take(Runtime& worker, const Refused& refused) {
  if (refused.type != Reply::message_name) {
    refuse_call(worker, refused.ticket, refused.error);
    return;
  }
  worker.channels->note_answered(refused.ticket);
  fail_call(worker, refused.ticket, refused.error);
}

void take(Runtime& worker,
          const OneOf<Arrival, TreeNews, EndBarrier, AwaitRest, AtRest, Goodbye> auto& message) {
  worker.group->termination().receive(message);
}

// Messages that it takes from the start.

template <class T>
concept ForCoordinator = OneOf<T, LinkReport, LinkLost, RosterConfirmed>;
template <class T>
concept ForGroup = OneOf<T, Enlist, Dismissal, LinkProbe, Roster, NodeLost, Departure>;
template <class T>
concept TakenFromStart = ForCoordinator<T> || ForGroup<T> || OneOf<T, Alarm, AgentTask>;

void take(Runtime& worker, const Alarm& /*alarm*/) { worker.timers.run_due(); }
void take(Runtime& /*worker*/, const AgentTask& task) { task.run(); }
void take(Runtime& worker, const ForGroup auto& message) { worker.group->receive(message); }

void take(Runtime& worker, const ForCoordinator auto& message) {
  if (Coordinator* coordinator = worker.group->coordinator()) coordinator->receive(message);
}

/// A call's errors go to its caller. Any other error must not end the agent.
template <class T>
void take_guarded(const std::shared_ptr<Runtime>& worker, T& message) try {
  const UseRuntime use(worker);
  if (worker->is_stopped()) return;
  if (TakenFromStart<T> || worker->group->is_admitted()) return take(*worker, message);
  worker->group->defer([worker, message]() mutable { take_guarded(worker, message); });
} catch (...) {
  worker->log("an RPC message was dropped: " + current_error());
}

template <class... Ts>
caf::behavior behavior_for(const std::shared_ptr<Runtime>& worker) {
  return {[worker](Ts& message) { take_guarded(worker, message); }...};
}

}  // namespace

// CAF tries the handlers in order, so the most frequent come first.
caf::behavior agent_behavior(const std::shared_ptr<Runtime>& runtime) {
  return behavior_for<Deliver, Reply, Call, Taken, Deferred, DropHold, AddHold, EndContext,
                      EnterContext, Alarm, AgentTask, Unanswered, Withdraw, CycleProbe,
                      EndBroadcast, GpuRoute, TraceBatch, Refused, NodeLost, Departure, TreeNews,
                      Arrival, EndBarrier, AwaitRest, AtRest, Goodbye, Enlist, LinkReport, LinkLost,
                      RosterConfirmed, Dismissal, LinkProbe, Roster>(runtime);
}

}  // namespace troupe::rpc
