#pragma once

// Control flow that depends on a tensor. Called directly, these read the condition on the host. In
// a graph the device decides, at each replay. Either way they draw the same random numbers.
//
// A condition of another size, or shapes and types that must agree and do not, are a `ShapeError`.
// In a graph, a condition or a result that is not on the graph's device is a `TypeError`.

#include "troupe/tensor/graph.hpp"

namespace troupe {

/// `then(operands)` if the one element of `condition` is not zero, and else `otherwise(operands)`.
/// The gradient is that of the branch taken. In a graph, both must give the same shapes and types.
Tensors cond(const Tensor& condition, const TensorFunction& then, const TensorFunction& otherwise,
             const Tensors& operands = {});

/// Replaces `state` by `body(state)` while the one element of `condition(state)` is not zero. The
/// body keeps the state's shapes and types. In a graph, no gradient can pass through the loop.
Tensors while_loop(const std::function<Tensor(const Tensors&)>& condition,
                   const TensorFunction& body, Tensors state);

}  // namespace troupe
