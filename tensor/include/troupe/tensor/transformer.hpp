#pragma once

// Steps of a transformer's layers that take one pass over memory, where composing them would take
// several and keep more for backward.

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// silu(gate) * up.
Tensor swiglu(const Tensor& gate, const Tensor& up);

/// Rotary positions. In each head of `x`, [batch, time, heads, features], it turns features i and
/// i + features / 2 as a pair. `cosines` and `sines` are [time, features / 2], and get no gradient.
Tensor rotate_pairs(const Tensor& x, const Tensor& cosines, const Tensor& sines);

}  // namespace troupe
