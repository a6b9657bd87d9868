// A message for a user's actor travels as a call, which the agent hands to the actor's mailbox and
// the actor answers. That is how it gets a context, backpressure and errors.

#include "troupe/actors/caf/actor.hpp"

#include <cstdio>

#include "limits/limits.hpp"
#include "node/endpoint.hpp"
#include "rpc/calls/calling.hpp"
#include "rpc/calls/functions.hpp"

namespace troupe::rpc {
namespace {

struct Delivery : LocalMessage {
  Scope scope;
  Value::Object message;
  bool wants_answer = false;
  AnyPromise promise;
};

struct Resumption : LocalMessage {
  Activity::Token token;
  std::function<void()> task;
};

/// The name of the actor whose constructor is running.
thread_local const std::string* name_of_new_actor = nullptr;
thread_local Actor* running_actor = nullptr;

std::string enrolled_name(const std::string& name) { return "actor/" + name; }

/// Null if there is none.
caf::actor actor_if_any(const std::string& name) {
  caf::actor actor;
  runtime()->mail.with_exchange(
      [&](const Exchange& exchange) { actor = exchange.find(enrolled_name(name)); });
  return actor;
}

caf::actor actor_called(const std::string& name) {
  caf::actor actor = actor_if_any(name);
  if (actor) return actor;
  const auto reason = runtime()->endings->find(name);
  throw InputError(
      "there is no actor called '{}'; {}", name,
      reason && reason->is_ready() ? "it has ended: " + reason->wait() : "it may have ended");
}

/// CAF's errors are codes, so the text travels as the error's context.
caf::error exit_with(const std::string& text) {
  return caf::make_error(caf::sec::runtime_error, text);
}

std::string reason_of(const caf::error& error) {
  if (!error || error == caf::exit_reason::normal) return "it quit";
  if (error == caf::exit_reason::user_shutdown) return "it was stopped";
  if (error.context().match_elements<std::string>()) return error.context().get_as<std::string>(0);
  return caf::to_string(error);
}

/// Ends the actor for an error that nobody waits for. Any thread may call it.
void crash(const caf::actor_addr& address, const std::string& name, const std::string& error) {
  const std::string line =
      fmt::format("troupe: the actor '{}' has failed: {}\n", printable(name), printable(error));
  std::fputs(line.c_str(), stderr);
  if (running_actor != nullptr && running_actor->address() == address) {
    running_actor->quit(exit_with(error));
  } else if (const auto actor = caf::actor_cast<caf::actor>(address)) {
    caf::anon_send(actor, caf::exit_msg{nullptr, exit_with(error)});
  }
}

Future<Value> deliver_to(const std::string& name, const Value& message, bool wants_answer) {
  const AnyPromise promise(fmt::format("the actor '{}' ended before it answered", name));
  caf::anon_send(
      wants_answer ? actor_called(name) : actor_if_any(name),
      Delivery{
          {}, Scope::branch(), message.get<Value::Object>("a message"), wants_answer, promise});
  // A `send` counts as answered once the actor has handled it, or has ended.
  return Future<Value>(wants_answer ? promise.future() : settled({promise.future()}));
}

Future<std::string> ending_of(const caf::actor& actor) {
  const Promise<std::string> reason;
  actor->attach_functor([reason](const caf::error& error) { reason.set(reason_of(error)); });
  return reason.future();
}

Future<std::string> end_of_actor(const std::string& name) {
  if (const caf::actor actor = actor_if_any(name)) return ending_of(actor);
  return runtime()->endings->find(name).value_or(
      ready<std::string>("it had ended long before, or never ran"));
}

void remember_ending(const std::shared_ptr<ActorEndings>& endings, const std::string& name,
                     const caf::actor& actor) {
  const Future<std::string> reason = ending_of(actor);
  endings->add(name, reason);
  reason.on_ready([endings = std::weak_ptr(endings), name](const AnyFuture&) {
    if (const auto kept = endings.lock()) kept->note_end(name);
  });
}

}  // namespace

Actor::Actor(caf::actor_config& config) : event_based_actor(config) {
  if (name_of_new_actor == nullptr) throw Error("an rpc::Actor must be started with rpc::spawn");
  handle_ = {rpc::self().rank, *std::exchange(name_of_new_actor, nullptr)};
  if (getf(is_detached_flag)) actors::require_threads(1);
  set_default_handler(
      [this](caf::scheduled_actor*, caf::message_view& view) -> caf::result<caf::message> {
        take(view.move_content_to_message());
        return caf::delegated<caf::message>();
      });
  set_exception_handler([](caf::scheduled_actor*, std::exception_ptr& error) {
    try {
      std::rethrow_exception(error);
    } catch (...) {
      return exit_with(current_error());
    }
  });
}

Actor::resume_result Actor::resume(caf::execution_unit* unit, size_t most_messages) {
  const UseScope use({.level = 1}, getf(is_detached_flag) ? MayBlock::yes : MayBlock::no);
  running_actor = this;
  const resume_result result = event_based_actor::resume(unit, most_messages);
  running_actor = nullptr;
  return result;
}

void Actor::take(const caf::message& message) {
  if (message.match_elements<Resumption>()) {
    message.get_as<Resumption>(0).task();
  } else if (message.match_elements<Delivery>()) {
    const auto& delivery = message.get_as<Delivery>(0);
    const UseScope use(delivery.scope);
    const AnyPromise outcome;
    outcome.follow([&] { return handle_now(delivery.message); });
    if (delivery.wants_answer) {
      delivery.promise.follow([&] { return outcome.future(); });
      if (const auto worker = runtime_if_any(); worker && !outcome.future().is_ready()) {
        worker->mail.send(maker_of(delivery.scope.call), Deferred{delivery.scope.call});
      }
      return;
    }
    // Nobody waits for the answer to a `send`, so an error ends the actor.
    const auto end_on_error = [this](const Future<void>& done) {
      try {
        done.wait();
      } catch (...) {
        crash(address(), handle_.name, current_error());
      }
    };
    if (const Future<void> done(outcome.future()); done.is_ready()) {
      end_on_error(done);
    } else {
      then(done, end_on_error);
    }
    delivery.promise.set({});
  }
}

AnyFuture Actor::handle_now(const Value::Object& message) {
  caf::message opened = actors::decoders().find(message.type).open(message.parcel);
  answer_.reset();
  caf::behavior behavior = current_behavior();  // A copy, since a handler may replace it.
  if (!behavior(opened)) {
    throw TypeError("the actor '{}' has no handler for the message '{}'", handle_.name,
                    message.type);
  }
  return std::exchange(answer_, std::nullopt).value_or(AnyFuture::ready());
}

AnyFuture::Runner Actor::mailbox_runner(std::shared_ptr<std::atomic<bool>> has_run) {
  return [address = address(), name = handle_.name,
          has_run = std::move(has_run)](std::function<void()> task) {
    const auto actor = caf::actor_cast<caf::actor>(address);
    if (!actor) throw Error("the actor '{}' has ended", name);
    const auto run = [has_run, task = std::move(task)] {
      *has_run = true;
      task();
    };
    caf::anon_send(actor, Resumption{{}, runtime()->activity->begin(), run});
  };
}

// A continuation that never ran has failed only because its actor had ended.
void Actor::end_if_unheard(const AnyFuture& result, std::shared_ptr<std::atomic<bool>> has_run) {
  result.if_unheard([address = address(), name = handle_.name,
                     has_run = std::move(has_run)](const std::string& error) {
    if (*has_run) crash(address, name, error);
  });
}

ActorHandle detail::start_actor(const std::string& name,
                                const std::function<caf::actor(caf::actor_system&)>& spawn) {
  const auto worker = runtime();
  const ActorHandle handle{worker->mail.rank(),
                           name.empty() ? fmt::format("#{}", worker->mail.new_id()) : name};
  // This runs on one of the node's streams, which the node outlives.
  Exchange* exchange = nullptr;
  worker->mail.with_exchange([&](Exchange& open) { exchange = &open; });
  if (exchange == nullptr) throw Error("RPC has ended");

  const auto refuse = [&] { return InputError("there is an actor called '{}' already", name); };
  if (actor_if_any(handle.name)) throw refuse();
  name_of_new_actor = &handle.name;
  const caf::actor actor = spawn(exchange->system());
  try {
    exchange->enroll(enrolled_name(handle.name), actor);
  } catch (const Error&) {
    caf::anon_send_exit(actor, caf::exit_reason::user_shutdown);
    throw refuse();
  }
  remember_ending(worker->endings, handle.name, actor);
  return handle;
}

AnyFuture ActorHandle::post(std::string_view type, Parcel parcel, bool wants_answer) const {
  actors::decoders().find(std::string(type));  // Or a `send` would fail unseen.
  const Value message = Value::holding(Value::Object{std::string(type), std::move(parcel)});
  const std::string subject = fmt::format("the actor '{}' with '{}'", name, type);
  const AnyFuture answer =
      request(*runtime(), worker, {"troupe.actor.deliver", {name, message, wants_answer}},
              {.subject = subject});
  answer.report_if_unheard("a message to an actor");
  return answer;
}

Future<std::string> ActorHandle::ended() const {
  const Promise<std::string> reason;
  request(*runtime(), worker, {"troupe.actor.ended", {name}},
          {.is_internal = true, .is_standing = true})
      .on_ready([reason](const AnyFuture& done) {
        try {
          reason.set(Future<std::string>(done).wait());
        } catch (...) {
          reason.set(current_error());
        }
      });
  return reason.future();
}

void ActorHandle::stop() const {
  request(*runtime(), worker, {"troupe.actor.stop", {name}}, {.is_internal = true});
}

Future<ActorHandle> find_actor(const Callee& callee, const std::string& name) {
  return Future<ActorHandle>(call_async(callee, "troupe.actor.find", {name}));
}

void add_actor_functions() {
  const auto add = [](const char* name, const auto& function) {
    add_built_in(name, nullptr, detail::make_function(function), RunsOn::agent);
  };
  add("actor.deliver", &deliver_to);
  add("actor.ended", &end_of_actor);
  add("actor.stop", [](const std::string& name) {
    caf::anon_send_exit(actor_called(name), caf::exit_reason::user_shutdown);
  });
  add("actor.find", [](const std::string& name) {
    actor_called(name);
    return ActorHandle{self().rank, name};
  });
}

}  // namespace troupe::rpc
