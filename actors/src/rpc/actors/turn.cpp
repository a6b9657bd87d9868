#include "rpc/actors/turn.hpp"

#include "node/endpoint.hpp"
#include "rpc/actors/lifecycle.hpp"
#include "rpc/calls/serving.hpp"

namespace troupe::rpc {
namespace {

void reply_with(Runtime& runtime, const Mailbox& mailbox, const ReturnPath& path,
                AnyFuture outcome) try {
  send_result(runtime, path, std::move(outcome));
} catch (...) {
  send_failure(runtime, path,
               Failure::of(std::current_exception(), runtime.self().name,
                           fmt::format("the actor '{}'", mailbox.handle().name)));
}

}  // namespace

void Turn::take(Actor& actor) {
  const Turn turn(actor);
  if (auto entry = turn.mailbox_->begin_turn()) {
    if (auto* delivery = std::get_if<Delivery>(&*entry)) {
      turn.handle(*delivery);
    } else {
      const Tracer::Span span(turn.runtime_->tracer, "continuation", 0, actor.handle().name);
      std::get<Continuation>(*entry).run();
    }
  }
  turn.mailbox_->end_turn();
}

void Turn::handle(Delivery& delivery) const {
  Deliver& message = delivery.message;
  if (message.kind == Deliver::Kind::stop) actor_->obey_stop();
  if (message.kind == Deliver::Kind::stop || delivery.is_withdrawn) {
    mailbox_->acknowledge(message);
    return;
  }
  if (delivery.broadcast && delivery.broadcast->has_failed()) {
    turn_away(*runtime_, message, "the message's tensors did not reach the actor", false);
    return;
  }

  const Tracer::Span span(runtime_->tracer, message.type, message.id, mailbox_->handle().name);
  const UseScope use(scope_for(*runtime_, message.id, message.scope, delivery.context));
  AnyFuture outcome = run_handler(delivery);
  if (message.kind == Deliver::Kind::ask) {
    answer(delivery, std::move(outcome));
    return;
  }
  fail_on_error(outcome);
  mailbox_->acknowledge(message);
}

AnyFuture Turn::run_handler(Delivery& delivery) const try {
  Deliver& message = delivery.message;
  Tensors& tensors = message.payload.tensors;
  if (delivery.broadcast) tensors = delivery.broadcast->wait();
  // The handler may change its tensors, so it needs its own where others have the same.
  if (delivery.broadcast || (message.is_reused && maker_of(message.id) == runtime_->mail.self())) {
    for (Tensor& x : tensors) x = x.detach().clone().requires_grad_(x.requires_grad());
  }
  caf::message opened =
      actors::decoders()
          .find(message.type)
          .open(unpack(std::move(message.payload), delivery.references, delivery.context));

  actor_->answer_.reset();
  caf::behavior behavior = actor_->current_behavior();  // A copy, since a handler may replace it.
  if (!behavior(opened)) {
    throw TypeError("the actor '{}' has no handler for the message '{}'", mailbox_->handle().name,
                    message.type);
  }
  return actor_->answer_ ? *std::exchange(actor_->answer_, std::nullopt) : AnyFuture::ready();
} catch (...) {
  const AnyPromise failure;
  failure.fail(std::current_exception());
  return failure.future();
}

void Turn::answer(Delivery& delivery, AnyFuture outcome) const {
  Deliver& message = delivery.message;
  ReturnPath path{message.id, message.channel, delivery.context, message.scope.records,
                  std::move(message.way_back)};
  // A handler that a kill has interrupted has not failed of its own accord.
  if (outcome.has_failed() && mailbox_->is_killed()) {
    mailbox_->defer(message.id);
    mailbox_->acknowledge(message);
    return;
  }
  if (outcome.is_ready()) {
    reply_with(*runtime_, *mailbox_, path, std::move(outcome));
    return;
  }

  mailbox_->defer(message.id);
  mailbox_->acknowledge(message);
  path.channel = 0;
  outcome.on_ready([runtime = actor_->runtime_, mailbox = actor_->inbox_,
                    path = std::move(path)](const AnyFuture& done) {
    if (mailbox->take_deferred(path.call)) reply_with(*runtime, *mailbox, path, done);
  });
}

// Nobody waits for the answer to a `send`, so an error makes the actor fail.
void Turn::fail_on_error(const AnyFuture& outcome) const {
  outcome.on_ready([runtime = actor_->runtime_, mailbox = actor_->inbox_,
                    instance = actor_->instance_](const AnyFuture& done) {
    try {
      if (!done.is_cancelled()) done.result();
    } catch (...) {
      crash(*runtime, *mailbox, instance, current_error());
    }
  });
}

}  // namespace troupe::rpc
