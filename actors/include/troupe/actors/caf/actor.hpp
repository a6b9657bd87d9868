#pragma once

// Actors of your own, on RPC's workers:
//
//     struct Add { Tensor x; TROUPE_MESSAGE("add", x) };
//
//     class Total : public rpc::Actor {
//      public:
//       using Actor::Actor;
//       caf::behavior make_behavior() override {
//         return handlers([this](const Add& add) { return sum_ = sum_ + add.x; });
//       }
//      private:
//       Tensor sum_ = zeros({});
//     };
//
//     register_messages<Add>();                                       // at the start of main
//     rpc::register_actor<Total>("total");
//
//     const rpc::ActorHandle total = rpc::spawn<Total>("worker1", "scores").wait();
//     const Tensor so_far = total.ask<Tensor>(Add{x}).wait();

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <caf/actor_system.hpp>
#include <caf/event_based_actor.hpp>

#include "troupe/actors/caf/message.hpp"
#include "troupe/actors/rpc.hpp"

namespace troupe::rpc {

/// Refers to an actor on any worker. A handle is only a name, so it may be sent anywhere, and keeps
/// nothing alive.
///
/// Messages from one sender arrive in order, with the sender's autograd context. Their tensors are
/// copies. Outside a handler, sending blocks while the receiver is too far behind. Any thread may
/// use a handle. `ask` and `send` throw an `InputError` for a message that is not registered.
struct ActorHandle {
  int worker = 0;  ///< The rank of the actor's worker.
  std::string name;

  /// The future of what the handler returns or throws.
  template <class Answer = void, Message T>
  Future<Answer> ask(const T& message) const {
    return Future<Answer>(post(T::message_name, encode(message, wire::TensorMode::live), true));
  }

  /// Sends a message that gets no answer. If the handler throws, the actor ends, with that error as
  /// the reason.
  template <Message T>
  void send(const T& message) const {
    post(T::message_name, encode(message, wire::TensorMode::live), false);
  }

  /// Monitors the actor: the future gives the reason once the actor has ended, or its worker is
  /// lost. A worker remembers the reasons of the last 10,000 actors that have ended.
  Future<std::string> ended() const;
  /// Ends the actor, once it has handled the messages that were sent before.
  void stop() const;

  TROUPE_FIELDS(worker, name)

 private:
  AnyFuture post(std::string_view type, Parcel parcel, bool wants_answer) const;
};

/// The base class of an actor on a worker. It is an ordinary event-based CAF actor, except that
/// this class needs CAF's default handler for itself: do not replace that handler.
class Actor : public caf::event_based_actor {
 public:
  explicit Actor(caf::actor_config& config);

  const ActorHandle& handle() const { return handle_; }

  resume_result resume(caf::execution_unit* unit, size_t most_messages) override;

 protected:
  /// A behavior whose handlers each take one message, and return the answer to `ask`: nothing,
  /// anything sendable, or a `Future` of either.
  template <class... Handlers>
  caf::behavior handlers(Handlers... each) {
    return {answering(std::move(each), detail::SignatureOf<Handlers>())...};
  }

  /// `future.then(next)`, with `next` run by this actor between two of its messages. This is how a
  /// handler waits; calling `wait` there is an error, unless the actor has a thread of its own.
  /// If the result fails and is dropped unread, the actor ends, with that error as the reason.
  template <class T, class Next>
  auto then(const Future<T>& future, Next next) {
    const auto has_run = std::make_shared<std::atomic<bool>>();
    auto result = future.then(std::move(next), mailbox_runner(has_run));
    end_if_unheard(result, has_run);
    return result;
  }

 private:
  template <class Handler, class R, class T>
  auto answering(Handler handler, detail::Signature<R, T> /*signature*/) {
    return [this, handler = std::move(handler)](std::remove_cvref_t<T>& message) {
      answer_ = outcome_of([&]() -> R { return handler(std::move(message)); });
    };
  }

  AnyFuture::Runner mailbox_runner(std::shared_ptr<std::atomic<bool>> has_run);
  void end_if_unheard(const AnyFuture& result, std::shared_ptr<std::atomic<bool>> has_run);
  void take(const caf::message& message);
  AnyFuture handle_now(const Value::Object& message);

  ActorHandle handle_;
  std::optional<AnyFuture> answer_;  // The answer of the handler that has just run.
};

namespace detail {

ActorHandle start_actor(const std::string& name,
                        const std::function<caf::actor(caf::actor_system&)>& spawn);

}  // namespace detail

/// Registers the constructor `A(caf::actor_config&, Params...)`. Actors share two threads per
/// worker, so an actor that computes for long or blocks should be registered with `caf::detached`.
template <std::derived_from<Actor> A, class... Params>
void register_actor(const std::string& type, caf::spawn_options options = caf::no_spawn_options) {
  const auto start = [options](const std::string& name, const Params&... arguments) {
    return detail::start_actor(name, [&](caf::actor_system& system) -> caf::actor {
      return caf::has_detach_flag(options) ? system.spawn<A, caf::detached>(arguments...)
                                           : system.spawn<A>(arguments...);
    });
  };
  detail::add_function(type, &detail::class_key<A>, detail::make_function(start));
}

/// Starts an actor, which lives until it quits, is stopped, or its worker ends. An empty `name` is
/// replaced by a generated one. If the name is taken on that worker, the future fails with an
/// `InputError`.
template <std::derived_from<Actor> A, class... Args>
  requires std::constructible_from<A, caf::actor_config&, const Args&...>
Future<ActorHandle> spawn(const Callee& callee, const std::string& name, const Args&... given) {
  return Future<ActorHandle>(call_async(callee, detail::name_of(&detail::class_key<A>, typeid(A)),
                                        {name, Value(given)...}));
}

/// Fails with an `InputError` if that worker has no such actor.
Future<ActorHandle> find_actor(const Callee& callee, const std::string& name);

}  // namespace troupe::rpc
