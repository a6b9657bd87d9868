#pragma once

// Troupe's own: not part of the compatibility promise.

#include "troupe/tensor/autograd.hpp"

namespace troupe {

/// `x`, for several products to read. On a GPU each then adds its gradient to the sum as it
/// computes it, which spares a pass over memory and a rounding. For a graph to give the bits of
/// direct calls, it must hold all of those products or none.
Tensor shared_input(const Tensor& x);

/// Whether `edge` leads to a result of `shared_input`.
bool is_shared_input(const autograd::Edge& edge);

}  // namespace troupe
