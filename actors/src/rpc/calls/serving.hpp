#pragma once

// The callee's side of a call. None of these block.

#include "rpc/calls/payload.hpp"

namespace troupe::rpc {

// For the agent.
void serve(Runtime& runtime, Call call);
/// Answers a call that was not taken in.
void refuse_call(Runtime& runtime, Id call, const std::exception_ptr& error);

// What a function and an actor's handler have in common.

Scope scope_for(Runtime& runtime, Id call, CallerScope caller,
                std::shared_ptr<ContextState> context);

struct ReturnPath {
  Id call = 0;
  Id channel = 0;
  std::shared_ptr<ContextState> context;
  bool records = true;
  DeviceMap devices;
  Copying copying = Copying::result;
};

/// Throws, and sends nothing, if `outcome` has failed or cannot be sent.
void send_result(Runtime& runtime, const ReturnPath& path, AnyFuture outcome);
void send_failure(Runtime& runtime, const ReturnPath& path, const Failure& failure);

}  // namespace troupe::rpc
