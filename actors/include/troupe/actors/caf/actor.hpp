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

#include "troupe/actors/caf/handle.hpp"

namespace troupe::rpc {

class Mailbox;
class Runtime;

namespace detail {

template <class A>
const std::string& actor_type() {
  return name_of(&class_key<A>, typeid(A));
}

using Spawner = std::function<caf::actor(caf::actor_system&, bool is_detached)>;

/// On the new actor's worker. `type` must outlive the actor.
Value start_actor(const Value& start, const std::string& type, bool is_detached,
                  const Spawner& spawn);
Future<ActorHandle> spawn_actor(const Callee& callee, const std::string& type,
                                const std::string& name, List arguments, bool is_child);

}  // namespace detail

/// The base class of an actor on a worker. It is an ordinary event-based CAF actor, except that
/// this class needs CAF's default handler for itself: do not replace that handler.
class Actor : public caf::event_based_actor {
 public:
  explicit Actor(caf::actor_config& config);

  const ActorHandle& handle() const;

  resume_result resume(caf::execution_unit* unit, size_t most_messages) override;
  bool cleanup(caf::error&& reason, caf::execution_unit* unit) override;

 protected:
  /// A behavior whose handlers each take one message, and return the answer to `ask`: nothing,
  /// anything sendable, or a `Future` of either.
  template <class... Handlers>
  caf::behavior handlers(Handlers... each) {
    return {answering(std::move(each), detail::SignatureOf<Handlers>())...};
  }

  /// `future.then(next)`, with `next` run by this actor between two of its messages. This is how a
  /// handler waits; calling `wait` there is an error, unless the actor has a thread of its own.
  /// If the result fails and is dropped unread, the actor fails, with that error as the reason.
  template <class T, class Next>
  auto then(const Future<T>& future, Next next) {
    const auto has_run = std::make_shared<std::atomic<bool>>();
    auto result = future.then(std::move(next), mailbox_runner(has_run));
    end_if_unheard(result, has_run);
    return result;
  }

  /// Timers, whose `task` runs as a continuation does. Cancelling the future ends the timer. A
  /// periodic timer skips the times at which the actor was busy.
  Future<void> run_after(Duration delay, std::function<void()> task);
  Future<void> run_every(Duration period, std::function<void()> task);

  /// Sends `to` what `next` returns, an optional message, until that is empty. This actor runs
  /// `next` only when `to` has room, and handles its own messages meanwhile. The future is ready
  /// once `to` has handled them all. The stream ends early if that is cancelled, or with the first
  /// error of an `ask`.
  template <class Next>
  Future<void> stream_to(const ActorHandle& to, Next next) {
    return stream_encoded(to, [next = std::move(next)]() mutable {
      const auto message = next();
      return message ? std::optional(detail::EncodedMessage::of(*message)) : std::nullopt;
    });
  }

  /// Like `spawn`, but the child is killed when this actor ends.
  template <std::derived_from<Actor> A, class... Args>
    requires std::constructible_from<A, caf::actor_config&, const Args&...>
  Future<ActorHandle> spawn_child(const Callee& callee, const std::string& name,
                                  const Args&... given) {
    return detail::spawn_actor(callee, detail::actor_type<A>(), name, {Value(given)...}, true);
  }

  /// From when the future is ready, if either actor fails or is lost, so does the other. A link
  /// does not outlast a restart.
  Future<void> link_with(const ActorHandle& other);

  /// Leaves a copy of anything sendable with the supervisor, for `saved_state` after a restart. The
  /// future is ready once the copy is there. Without a supervisor this does nothing.
  Future<void> save_state(const Value& state);
  using event_based_actor::save_state;
  /// In the constructor: the last state that this actor's predecessors have saved.
  template <Sendable T>
  std::optional<T> saved_state() const {
    return saved_value().as<std::optional<T>>();
  }
  /// How often its supervisor has started this actor before.
  int restart_count() const;

 private:
  friend class Turn;

  template <class Handler, class R, class T>
  auto answering(Handler handler, detail::Signature<R, T> /*signature*/) {
    return [this, handler = std::move(handler)](std::remove_cvref_t<T>& message) {
      answer_ = outcome_of([&]() -> R { return handler(std::move(message)); });
    };
  }

  AnyFuture::Runner mailbox_runner(std::shared_ptr<std::atomic<bool>> has_run,
                                   bool holds_up_join = true);
  void end_if_unheard(const AnyFuture& result, std::shared_ptr<std::atomic<bool>> has_run);
  Future<void> repeat_after(const AnyFuture& first, const AnyPromise& result, bool holds_up_join,
                            std::function<std::optional<AnyFuture>()> step);
  Future<void> stream_encoded(const ActorHandle& to,
                              std::function<std::optional<detail::EncodedMessage>()> next);
  static Value saved_value();
  /// When `ActorHandle::stop` has its turn.
  virtual void obey_stop() { quit(caf::exit_reason::user_shutdown); }

  std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<Mailbox> inbox_;
  uint64_t instance_ = 0;
  bool may_block_ = false;
  std::optional<AnyFuture> answer_;  // The answer of the handler that has just run.
};

/// Registers the constructor `A(caf::actor_config&, Params...)`. Actors share two threads per
/// worker, so an actor that computes for long or blocks should be registered with `caf::detached`.
template <std::derived_from<Actor> A, class... Params>
void register_actor(const std::string& type, caf::spawn_options options = caf::no_spawn_options) {
  const auto start = [type, options](const Value& details, const Params&... arguments) {
    const auto spawn = [&](caf::actor_system& system, bool is_detached) -> caf::actor {
      return is_detached ? system.spawn<A, caf::detached>(arguments...)
                         : system.spawn<A>(arguments...);
    };
    return detail::start_actor(details, type, caf::has_detach_flag(options), spawn);
  };
  detail::add_function(type, &detail::class_key<A>, detail::make_function(start));
}

/// Starts an actor, which lives until it quits, fails, is stopped, or its worker ends. An empty
/// `name` is replaced by a generated one. If the name is taken on that worker, the future fails
/// with an `InputError`.
template <std::derived_from<Actor> A, class... Args>
  requires std::constructible_from<A, caf::actor_config&, const Args&...>
Future<ActorHandle> spawn(const Callee& callee, const std::string& name, const Args&... given) {
  return detail::spawn_actor(callee, detail::actor_type<A>(), name, {Value(given)...}, false);
}

}  // namespace troupe::rpc
