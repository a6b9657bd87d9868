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

struct Manner {
  /// The caller waits for the answer, so its tensors need no copy.
  bool is_awaited = false;
  /// RPC's own small calls carry no context, and neither wait for room nor time out.
  bool is_internal = false;
  /// It may never be answered, so `join` does not wait for it.
  bool is_standing = false;
  Id keep_as = 0;
  /// What errors call it, if not by the function's name.
  std::string_view subject;
};

/// The future holds a `Value`.
AnyFuture request(Runtime& runtime, const Callee& callee, Invocation invocation,
                  Manner manner = {});

// For the agent.
void take_reply(Runtime& runtime, Reply reply);
void fail_call(Runtime& runtime, Id call, const std::exception_ptr& error);

}  // namespace troupe::rpc
