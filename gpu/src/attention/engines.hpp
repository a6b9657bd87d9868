#pragma once

// The two ways to launch a pass of attention on the current stream.

#include "attention/plan.hpp"

namespace troupe::gpu {

/// `workspace` has the plan's bytes.
void run_fused(const AttentionPlan& plan, const AttentionPass& pass, const Tensor& workspace);

/// With the kernels of attention.cu. Any padding must hold zeros.
void run_unfused(const AttentionPass& pass);
/// Tells the user, once, that those kernels stand in.
void report_unfused(const AttentionPass& pass, std::string_view cause);

}  // namespace troupe::gpu
