#pragma once

#include "rpc/calls/runtime.hpp"

namespace troupe::rpc {

/// Runs a backward pass on every worker that the context's graph reaches, and blocks until all are
/// done, even if one fails.
void run_backward(Runtime& runtime, const std::shared_ptr<ContextState>& context,
                  const Tensors& roots, bool retain_graph);

}  // namespace troupe::rpc
