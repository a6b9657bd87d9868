#pragma once

// What handles, groups and pools have in common.

#include <span>

#include "rpc/messaging/channels.hpp"

namespace troupe::rpc {

/// Until `room` is ready, a thread blocks and an actor pauses. Cycles are sought through
/// `receivers`.
void hold_sender_back(std::span<const ActorHandle> receivers, const AnyFuture& room);
/// The calling thread may go on to block on `answer`, which one of `receivers` is to give.
void note_ask(std::span<const ActorHandle> receivers, const AnyFuture& answer);

/// Posts the message, and holds its sender back if the mailbox is full.
void send_message(Runtime& runtime, const ActorHandle& to, PreparedMessage message,
                  const std::optional<AnyPromise>& answer = {});
AnyFuture ask_actor(Runtime& runtime, const ActorHandle& to, PreparedMessage message,
                    const AskOptions& options);

/// A promise for the answer to `message`, with its time-out or the default one. `actor` is null for
/// a pool.
AnyPromise promise_answer(Runtime& runtime, const ActorHandle* actor,
                          const PreparedMessage& message, std::optional<Duration> timeout);

/// Why an `ask` has failed.
enum class AskFailure : uint8_t {
  other,        ///< Such as an error of the handler's, which another attempt would meet again.
  interrupted,  ///< The actor or its worker has failed.
  absent,       ///< There is no such actor.
};

AskFailure classify(const std::exception_ptr& error);

}  // namespace troupe::rpc
