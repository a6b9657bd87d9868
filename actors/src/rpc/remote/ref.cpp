#include "troupe/actors/rpc/ref.hpp"

#include "rpc/calls/calling.hpp"
#include "rpc/calls/functions.hpp"
#include "rpc/protocol/hold.hpp"

namespace troupe::rpc {
namespace {

const Hold& held(const Value::Reference& reference) {
  if (!reference) throw Error("the remote reference refers to nothing");
  return *reference;
}

AnyFuture owned_object(const Value::Reference& reference) {
  const Token& token = held(reference).token();
  const auto worker = reference->runtime();
  if (!worker->mail.is_live(token.owner))
    throw NodeError("the object is gone: {}", worker->mail.loss_of(token.owner));
  if (token.owner != worker->mail.self()) {
    throw TypeError("the object belongs to {}, not to {}; fetch it",
                    worker->mail.worker(token.owner).name, worker->self().name);
  }
  return worker->objects.find(token.object);
}

/// Only the caller watches the deadline, so it tells the owner of a time-out. Every use of the
/// object then fails.
void pass_on_timeout(const Token& token, const AnyFuture& making) try {
  making.result();
} catch (const TimeoutError& late) {
  if (const auto worker = runtime_if_any()) {
    request(*worker, token.owner, {"troupe.time_out", {token.object, late.what()}},
            {.is_internal = true});
  }
} catch (...) {  // NOLINT(bugprone-empty-catch): the owner knows of any other failure, or is lost.
}

void time_out(Id object, const std::string& text) {
  fail_object(runtime()->objects.begin(object), std::make_exception_ptr(TimeoutError("{}", text)));
}

Value fetch_object(const Ref<>& ref) {
  const Box object = owned_object(ref.hold()).result();
  const std::scoped_lock lock(runtime()->stepping);
  return object.value();
}

}  // namespace

Hold::~Hold() {
  if (const auto worker = runtime_.lock()) drop(*worker, token_);
}

Value::Reference Hold::first(Runtime& runtime, WorkerId owner, Id object) {
  const Token token{owner, object, object};
  announce(runtime, token, runtime.mail.self());
  return std::make_shared<Hold>(runtime.weak_from_this(), token);
}

Value::Reference Hold::adopt(Runtime& runtime, const Token& token) {
  if (token.owner == runtime.mail.self()) runtime.objects.add_hold(token, token.owner);
  return std::make_shared<Hold>(runtime.weak_from_this(), token);
}

void Hold::drop(Runtime& runtime, const Token& token) {
  if (token.owner == runtime.mail.self()) {
    runtime.objects.drop_hold(token);
  } else {
    runtime.mail.send(token.owner, DropHold{token});
  }
}

Token Hold::pass_on() const { return {token_.owner, token_.object, runtime()->mail.new_id()}; }

// An owner that receives a hold adds the hold itself, which saves each method call two messages.
void Hold::announce(Runtime& runtime, const Token& token, WorkerId holder) {
  if (token.owner == runtime.mail.self()) {
    runtime.objects.add_hold(token, holder);
  } else if (token.owner != holder) {
    runtime.mail.send(token.owner, AddHold{token, holder});
  }
}

std::shared_ptr<Runtime> Hold::runtime() const {
  std::shared_ptr<Runtime> current = rpc::runtime();
  if (current != runtime_.lock()) throw Error("the remote reference is from before the last join");
  return current;
}

Worker AnyRef::owner() const { return held(hold_).runtime()->mail.worker(hold_->token().owner); }
bool AnyRef::is_owner() const { return held(hold_).token().owner == hold_->runtime()->mail.self(); }
AnyFuture AnyRef::copy() const {
  return call_async(owner(), "troupe.fetch", {Value::holding(hold_)});
}
Box AnyRef::object() const { return owned_object(hold_).result(); }

Box detail::Arguments::owned(const Value::Reference& reference) {
  return owned_object(reference).result();
}

Ref<Value> remote(const Callee& callee, const std::string& function, List arguments, Dict named) {
  const auto worker = runtime();
  const Id object = worker->mail.new_id();
  const Ref<Value> ref(Hold::first(*worker, worker->mail.resolve(callee), object));
  request(*worker, ref.hold()->token().owner, {function, std::move(arguments), std::move(named)},
          {.keep_as = object, .timeout = callee.timeout ? callee.timeout : worker->options.timeout})
      .on_ready(std::bind_front(pass_on_timeout, ref.hold()->token()));
  return ref;
}

AnyRef detail::own(Box object) {
  const auto worker = runtime();
  const Id id = worker->mail.new_id();
  const AnyRef ref(Hold::first(*worker, worker->mail.self(), id));
  worker->objects.begin(id)->set(std::move(object));
  return ref;
}

void add_reference_functions() {
  add_built_in("fetch", nullptr, detail::make_function(fetch_object, {"ref"}));
  add_agent_function("time_out", time_out);
  add_agent_function("ping", [] {});
}

}  // namespace troupe::rpc
