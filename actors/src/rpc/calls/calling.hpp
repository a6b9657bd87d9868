#pragma once

// The caller's side of a call.

#include <string>

#include "rpc/calls/runtime.hpp"

namespace troupe::rpc {

struct Invocation {
  std::string function;
  List positional;
  Dict named;
};

/// How a call is made.
struct Manner {
  /// The caller waits for the answer, so its tensors need no copy.
  bool is_awaited = false;
  /// RPC's own small calls carry no context, never wait for room in the window of `PendingCalls`,
  /// and are not traced.
  bool is_internal = false;
  /// The call may never be answered, so `join` does not wait for it.
  bool is_standing = false;
  /// If not 0, the callee keeps the result as the object with this id.
  Id keep_as = 0;
  std::optional<Duration> timeout;
};

/// The future holds a `Value`.
AnyFuture request(Runtime& runtime, WorkerId callee, Invocation invocation, Manner manner = {});
/// A user's call, to the present worker of a rank, with the default time-out if it gives none.
AnyFuture request_of(Runtime& runtime, const Callee& callee, Invocation invocation,
                     Manner manner = {});

// For the agent.
void take_reply(Runtime& runtime, Reply reply);
void fail_call(Runtime& runtime, Id call, const std::exception_ptr& error);

}  // namespace troupe::rpc
