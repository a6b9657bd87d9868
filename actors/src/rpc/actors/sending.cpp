#include "rpc/actors/sending.hpp"

#include "rpc/actors/lifecycle.hpp"
#include "rpc/calls/calling.hpp"

namespace troupe::rpc {
namespace {

/// Answers as `attempt` does, unless that is interrupted and may be tried again.
void retry_if_interrupted(const std::shared_ptr<Runtime>& runtime, const ActorHandle& to,
                          const PreparedMessage& message, const AnyFuture& attempt,
                          const AnyPromise& answer, int retries) {
  answer.future().pass_failure_to(attempt);
  attempt.on_ready([=](const AnyFuture& done) {
    if (answer.future().is_ready()) return;
    if (retries == 0 || classify(done.error()) != AskFailure::interrupted ||
        runtime->is_stopped()) {
      answer.follow([&] { return done; });
      return;
    }
    const AnyPromise next;
    retry_if_interrupted(runtime, to, message, next.future(), answer, retries - 1);
    runtime->channels->post(to, message, next);
  });
}

// A constructor does not wait, since its receiver may be a sibling that starts after it.
bool sender_blocks() {
  const RunningActor* sender = RunningActor::current();
  return may_block() &&
         (sender == nullptr || (sender->construction == nullptr && !sender->mailbox->is_excused()));
}

void send_signal(const ActorHandle& to, Deliver::Kind kind) {
  runtime()->channels->post(to, {{.kind = kind, .bytes = PendingCalls::bytes_per_call}});
}

}  // namespace

void send_message(Runtime& runtime, const ActorHandle& to, PreparedMessage message,
                  const std::optional<AnyPromise>& answer) {
  if (answer) note_ask({&to, 1}, answer->future());
  const auto room = runtime.channels->post(to, std::move(message), answer, !sender_blocks());
  if (!room) return;
  if (!answer && runtime.options.timeout && RunningActor::current() == nullptr) {
    runtime.timers.limit(*room, *runtime.options.timeout,
                         fmt::format("the actor '{}', whose mailbox is full,", to.name));
  }
  hold_sender_back({&to, 1}, *room);
}

void note_ask(std::span<const ActorHandle> receivers, const AnyFuture& answer) {
  const RunningActor* sender = RunningActor::current();
  if (sender == nullptr || !may_block()) return;
  for (const ActorHandle& receiver : receivers) sender->mailbox->note_ask(receiver, answer);
}

void hold_sender_back(std::span<const ActorHandle> receivers, const AnyFuture& room) {
  const RunningActor* sender = RunningActor::current();
  if (sender == nullptr) {
    if (sender_blocks()) room.result();
    return;
  }
  for (const ActorHandle& receiver : receivers) sender->mailbox->pause(receiver, room);
  if (sender_blocks()) sender->mailbox->await_room();
}

AnyPromise promise_answer(Runtime& runtime, const ActorHandle* actor,
                          const PreparedMessage& message, std::optional<Duration> timeout) {
  const AnyPromise answer;
  if (!timeout) timeout = runtime.options.timeout;
  if (timeout) {
    const std::string callee =
        actor == nullptr ? "a pool" : fmt::format("the actor '{}'", actor->name);
    runtime.timers.limit(answer.future(), *timeout,
                         fmt::format("{} with '{}'", callee, message.header.type));
  }
  return answer;
}

AnyFuture ask_actor(Runtime& runtime, const ActorHandle& to, PreparedMessage message,
                    const AskOptions& options) {
  if (options.retries < 0) throw InputError("ask: there cannot be {} retries", options.retries);
  const AnyPromise answer = promise_answer(runtime, &to, message, options.timeout);
  if (options.retries == 0 || message.packed.send) {
    send_message(runtime, to, std::move(message), answer);
  } else {
    message.header.is_reused = true;
    const AnyPromise first;
    retry_if_interrupted(runtime.shared_from_this(), to, message, first.future(), answer,
                         options.retries);
    send_message(runtime, to, std::move(message), first);
  }
  answer.future().report_if_unheard("a message to an actor");
  return answer.future();
}

// An error of the handler's is a `RemoteError`, whatever else it is.
AskFailure classify(const std::exception_ptr& error) try {
  if (error) std::rethrow_exception(error);
  return AskFailure::other;
} catch (const RemoteError&) {
  return AskFailure::other;
} catch (const ActorError&) {
  return AskFailure::interrupted;
} catch (const NodeError&) {
  return AskFailure::interrupted;
} catch (const InputError&) {
  return AskFailure::absent;
} catch (...) {
  return AskFailure::other;
}

AnyFuture ActorHandle::post(detail::EncodedMessage message, const AskOptions& options) const {
  const auto sender = runtime();
  return ask_actor(*sender, *this,
                   PreparedMessage::of(*sender, Deliver::Kind::ask, std::move(message)), options);
}

void ActorHandle::post(detail::EncodedMessage message) const {
  const auto sender = runtime();
  send_message(*sender, *this,
               PreparedMessage::of(*sender, Deliver::Kind::send, std::move(message)));
}

Future<std::string> ActorHandle::ended() const {
  const auto monitor = runtime();
  const Promise<std::string> reason;
  const WorkerId home = monitor->mail.resolve(worker);
  request(*monitor, home, {"troupe.actor.ended", {name}},
          {.is_internal = true, .is_standing = true})
      .on_ready([reason, mail = &monitor->mail, home](const AnyFuture& done) {
        reason.set(done.error() ? mail->loss_of(home) : Future<Ending>(done).wait().reason);
      });
  return reason.future();
}

void ActorHandle::stop() const { send_signal(*this, Deliver::Kind::stop); }
void ActorHandle::kill() const { send_signal(*this, Deliver::Kind::kill); }

Future<ActorHandle> find_actor(const Callee& callee, const std::string& name) {
  return Future<ActorHandle>(call_async(callee, "troupe.actor.find", {name}));
}

}  // namespace troupe::rpc
