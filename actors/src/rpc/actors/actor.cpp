#include "troupe/actors/caf/actor.hpp"

#include "rpc/actors/lifecycle.hpp"
#include "rpc/actors/turn.hpp"
#include "rpc/calls/calling.hpp"
#include "rpc/mailboxes/monitors.hpp"
#include "rpc/messaging/channels.hpp"

namespace troupe::rpc {
namespace {

Future<void> done_already() { return Future<void>(AnyFuture::ready()); }

/// Work that an actor repeats, each time that a future is ready, until `result` is.
struct Loop : std::enable_shared_from_this<Loop> {
  /// Returns the future that the next step waits for, or nothing after the last step.
  std::function<std::optional<AnyFuture>()> step;
  AnyFuture::Runner runner;
  AnyPromise result;

  void go_on_after(const AnyFuture& due) {
    const auto run = [self = shared_from_this()](const AnyFuture&) {
      try {
        if (self->result.future().is_ready()) return AnyFuture::ready();
        // A loop nests no deeper as it goes on.
        Scope scope = Scope::branch();
        --scope.level;
        const UseScope use(scope);
        if (const auto next = self->step()) self->go_on_after(*next);
      } catch (...) {
        self->result.fail(std::current_exception());
      }
      return AnyFuture::ready();
    };
    due.chain(run, runner).if_unheard(nullptr);
  }
};

}  // namespace

Actor::Actor(caf::actor_config& config) : event_based_actor(config) {
  const RunningActor* running = RunningActor::current();
  Construction* construction = running == nullptr ? nullptr : running->construction;
  if (construction == nullptr || std::exchange(construction->is_claimed, true))
    throw Error("an rpc::Actor must be started with rpc::spawn");
  runtime_ = runtime();
  inbox_ = running->mailbox->shared_from_this();
  instance_ = running->instance;
  may_block_ = construction->may_block;

  set_default_handler(
      [this](caf::scheduled_actor*, caf::message_view& view) -> caf::result<caf::message> {
        if (view.content().match_elements<Wake>()) Turn::take(*this);
        return caf::delegated<caf::message>();
      });
  set_exit_handler([this](caf::exit_msg& message) {
    if (!message.reason || is_orderly_stop(message.reason)) return;
    const Ending ending = ending_from(message.reason);
    quit(message.source && ending.is_failure
             ? exit_reason_of({"a linked actor has failed: " + ending.reason, true})
             : std::move(message.reason));
  });
  set_exception_handler([](caf::scheduled_actor*, std::exception_ptr& error) {
    try {
      std::rethrow_exception(error);
    } catch (...) {
      return exit_reason_of({current_error(), true});
    }
  });
}

const ActorHandle& Actor::handle() const { return inbox_->handle(); }

Actor::resume_result Actor::resume(caf::execution_unit* unit, size_t most_messages) {
  constexpr size_t fair_share = 64;  // CAF would let a busy actor keep its thread for ever.
  const UseScope use({.runtime = runtime_, .level = 1}, may_block_ ? MayBlock::yes : MayBlock::no);
  const std::shared_ptr<Mailbox> mailbox = inbox_;
  const RunningActor running(*mailbox, instance_, *this);
  return event_based_actor::resume(unit, std::min(most_messages, fair_share));
}

bool Actor::cleanup(caf::error&& reason, caf::execution_unit* unit) {
  const Ending ending = end_instance(*runtime_, *inbox_, instance_, ending_from(reason));
  return event_based_actor::cleanup(exit_reason_of(ending), unit);
}

AnyFuture::Runner Actor::mailbox_runner(std::shared_ptr<std::atomic<bool>> has_run,
                                        bool holds_up_join) {
  return [runtime = runtime_, mailbox = inbox_, instance = instance_, holds_up_join,
          has_run = std::move(has_run)](std::function<void()> task) {
    Continuation continuation{holds_up_join ? runtime->activity->begin() : nullptr,
                              [has_run, task = std::move(task)] {
                                *has_run = true;
                                task();
                              }};
    if (!mailbox->push(instance, continuation))
      throw ActorError("the actor '{}' has ended", mailbox->handle().name);
  };
}

// A continuation that never ran has failed only because its actor had ended.
void Actor::end_if_unheard(const AnyFuture& result, std::shared_ptr<std::atomic<bool>> has_run) {
  result.if_unheard([runtime = runtime_, mailbox = inbox_, instance = instance_,
                     has_run = std::move(has_run)](const std::string& error) {
    if (*has_run) crash(*runtime, *mailbox, instance, error);
  });
}

Future<void> Actor::run_after(Duration delay, std::function<void()> task) {
  const Future<void> due = timer(delay);
  const Future<void> done = then(due, std::move(task));
  done.pass_failure_to(due);
  return done;
}

Future<void> Actor::repeat_after(const AnyFuture& first, const AnyPromise& result,
                                 bool holds_up_join,
                                 std::function<std::optional<AnyFuture>()> step) {
  const auto has_run = std::make_shared<std::atomic<bool>>();
  const auto loop = std::make_shared<Loop>();
  loop->step = std::move(step);
  loop->runner = mailbox_runner(has_run, holds_up_join);
  loop->result = result;
  end_if_unheard(result.future(), has_run);
  loop->go_on_after(first);
  return Future<void>(result.future());
}

Future<void> Actor::run_every(Duration period, std::function<void()> task) {
  if (period <= Duration::zero())
    throw InputError("run_every: the period is {} ms, but must be positive", period.count());
  return repeat_after(
      timer(period), AnyPromise("the actor has ended"), false,
      [period, task = std::move(task), start = rpc::now()]() -> AnyFuture {
        task();
        return timer(std::chrono::ceil<Duration>(period - (rpc::now() - start) % period));
      });
}

// Each message is an `ask`, so that no failure goes unseen.
Future<void> Actor::stream_encoded(const ActorHandle& to,
                                   std::function<std::optional<detail::EncodedMessage>()> next) {
  const AnyPromise result("the actor has ended");
  const auto unfinished = std::make_shared<std::atomic<int64_t>>(1);  // The answers, and `next`.
  const auto finish_one = [result, unfinished](const AnyFuture& done) {
    if (done.error()) result.fail(done.error());
    if (--*unfinished == 0) result.set({});
  };
  const auto step = [=, this, next = std::move(next)]() -> std::optional<AnyFuture> {
    std::optional<detail::EncodedMessage> message = next();
    if (!message) {
      finish_one(AnyFuture::ready());
      return std::nullopt;
    }
    const AnyPromise answer;
    auto prepared = PreparedMessage::of(*runtime_, Deliver::Kind::ask, *std::move(message));
    ++*unfinished;
    answer.future().on_ready(finish_one);
    return runtime_->channels->post(to, std::move(prepared), answer).value_or(AnyFuture::ready());
  };
  return repeat_after(AnyFuture::ready(), result, true, step);
}

Future<void> Actor::link_with(const ActorHandle& other) {
  const WorkerId worker = runtime_->mail.resolve(other.worker);
  const Future<MailboxAddress> located(
      other.is_supervised
          ? rpc::request(*runtime_, worker, {"troupe.actor.locate", {other.name, Value()}},
                         {.is_internal = true})
          : ready(MailboxAddress{worker, other.name}));
  const auto linked = then(located, [this](const MailboxAddress& address) {
    const Instance self{inbox_->key(), instance_};
    return Future<Instance>(rpc::request(*runtime_, address.worker,
                                         {"troupe.actor.link", {address.mailbox, self}},
                                         {.is_internal = true}));
  });
  return then(linked, [this](const Instance& instance) {
    link_to(runtime_->monitors->stand_in(instance));
  });
}

Future<void> Actor::save_state(const Value& state) {
  if (!handle().is_supervised) return done_already();
  return Future<void>(
      rpc::request(*runtime_, runtime_->mail.resolve(handle().worker),
                   {"troupe.actor.save", {handle().name, inbox_->key(), restart_count(), state}},
                   {.is_internal = true}));
}

Value Actor::saved_value() {
  const RunningActor* running = RunningActor::current();
  if (running == nullptr || running->construction == nullptr)
    throw Error("saved_state: only the actor's constructor can do this");
  return *running->construction->saved;
}

int Actor::restart_count() const { return inbox_->restarts(); }

}  // namespace troupe::rpc
