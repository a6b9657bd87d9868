#pragma once

#include <optional>
#include <string>

#include "troupe/actors/caf/message.hpp"
#include "troupe/actors/rpc.hpp"

namespace troupe::rpc {

struct AskOptions {
  /// For all attempts together; by default `Options::timeout`. The message is still handled if it
  /// has left this worker by then.
  std::optional<Duration> timeout;
  /// How often to send the message again, if the actor or its worker fails before it answers. It
  /// may then be handled more than once, and after later messages. A message whose tensors are
  /// recorded in an autograd context is never sent again.
  int retries = 0;
};

namespace detail {

struct EncodedMessage {
  std::string_view type;
  Parcel parcel;

  template <Message T>
  static EncodedMessage of(const T& message) {
    return {T::message_name, encode(message, wire::TensorMode::live)};
  }
};

}  // namespace detail

/// Refers to an actor on any worker. A handle is only a name, so it may be sent anywhere, keeps
/// nothing alive, and stays valid when a supervisor restarts the actor.
///
/// Messages from one sender arrive in order, with the sender's autograd context. Their tensors are
/// copies. While the actor's mailbox is full, a sending thread blocks, and a sending actor pauses
/// after its handler. Any thread may use a handle. `ask` and `send` throw an `InputError` for a
/// message that is not registered.
struct ActorHandle {
  /// The rank of the worker that knows the name. The actor runs there, unless it is supervised.
  int worker = 0;
  std::string name;
  bool is_supervised = false;

  /// The future of what the handler returns or throws. It fails with an `ActorError` if the actor
  /// ends first, with a `NodeError` if its worker is lost, and with an `InputError` if there is no
  /// such actor.
  template <class Answer = void, Message T>
  Future<Answer> ask(const T& message, const AskOptions& options = {}) const {
    return Future<Answer>(post(detail::EncodedMessage::of(message), options));
  }

  /// Sends a message that gets no answer. If the handler throws, the actor fails, with that error
  /// as the reason.
  template <Message T>
  void send(const T& message) const {
    post(detail::EncodedMessage::of(message));
  }

  /// Monitors the actor: the future gives the reason once the actor has ended for good, or its
  /// worker is lost. A worker remembers the reasons of the last 10,000 actors that have ended.
  Future<std::string> ended() const;
  /// Ends the actor, once it has handled the messages that were sent before. It is not restarted.
  void stop() const;
  /// Makes the actor fail as soon as its present handler returns, ahead of its other messages. If
  /// that handler blocks on a future, the wait throws a `CancelledError`.
  void kill() const;

  auto operator<=>(const ActorHandle&) const = default;
  TROUPE_FIELDS(worker, name, is_supervised)

 private:
  AnyFuture post(detail::EncodedMessage message, const AskOptions& options) const;
  void post(detail::EncodedMessage message) const;
};

/// Fails with an `InputError` if that worker has no such actor. A supervised actor is found on its
/// supervisor's worker.
Future<ActorHandle> find_actor(const Callee& callee, const std::string& name);

}  // namespace troupe::rpc
