#pragma once

// Troupe's own: not part of the compatibility promise.
//
// Outside a graph, `cond` gives no gradient to a tensor that only the branch not taken uses, and an
// optimizer then leaves that tensor alone. A captured graph must produce a gradient tensor
// whichever branch runs. So in a graph such a gradient is zeros, and carries a *condition*: a
// boolean on the device, which is true if a direct call would have given a gradient.

#include "troupe/tensor/tensor.hpp"

namespace troupe::autograd {

/// The condition of `gradient`; undefined if the gradient always exists.
Tensor condition_of(const Tensor& gradient);
/// `gradient`, marked as existing only if `condition` is true. An undefined `condition` changes
/// nothing.
Tensor only_if(const Tensor& gradient, const Tensor& condition);

/// The sum, which exists if either term does. `sum` may be undefined.
Tensor add_gradient(const Tensor& sum, const Tensor& term);
/// The condition under which any of `gradients` exists.
Tensor any_exists(const Tensors& gradients);

/// After a replay: `gradient`, or an undefined tensor if its condition is false. It waits for the
/// current stream only if there is a condition.
Tensor if_it_exists(const Tensor& gradient);

}  // namespace troupe::autograd
