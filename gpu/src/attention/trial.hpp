#pragma once

#include <optional>

#include "attention/plan.hpp"

namespace troupe::gpu {

/// cuDNN's plan for passes of this shape, if it has one that agrees with Troupe's own kernels and
/// gives the same bits every time. The trial is also the plan's first run. It may be called during
/// a rehearsal.
std::optional<AttentionPlan> tried_plan(const AttentionPass& pass);

}  // namespace troupe::gpu
