#pragma once

// The callee's side of a call. The agent calls these, and they never block.

#include "rpc/calls/runtime.hpp"

namespace troupe::rpc {

void serve(Runtime& runtime, Call call);
/// Answers a call that was not taken in.
void refuse_call(Runtime& runtime, int caller, Id call, const std::exception_ptr& error);

}  // namespace troupe::rpc
