#pragma once

// Troupe's own: not part of the compatibility promise.
//
// Called directly, `cond` gives no gradient to what only the other branch uses, and an optimizer
// then leaves that alone. A graph must give a tensor either way. So there the gradient is zeros,
// and has a condition: a boolean on the device, which is true if a direct call would have given it.

#include "troupe/tensor/tensor.hpp"

namespace troupe::autograd {

/// Undefined for a gradient that always exists.
Tensor condition_of(const Tensor& gradient);
/// `gradient`, with that condition if it is defined.
Tensor only_if(const Tensor& gradient, const Tensor& condition);

/// The sum, which exists if either term does. `sum` may be undefined.
Tensor add_gradient(const Tensor& sum, const Tensor& term);
/// The condition under which any of `gradients` exists.
Tensor any_exists(const Tensors& gradients);

/// After a replay: `gradient`, or an undefined tensor if its condition is false. It waits for the
/// current stream only if there is a condition.
Tensor if_it_exists(const Tensor& gradient);

}  // namespace troupe::autograd
