#pragma once

#include "attention/plan.hpp"

namespace troupe::gpu {

/// Launches `pass` on the current stream. cuDNN runs it if it has a plan that, at its first use,
/// has agreed with Troupe's own kernels on random numbers. Otherwise those kernels run it, for
/// which any padding must hold zeros.
void run_attention_pass(AttentionPass pass);

}  // namespace troupe::gpu
