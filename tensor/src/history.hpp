#pragma once

#include <memory>

#include "troupe/tensor/autograd.hpp"

namespace troupe::autograd {

/// What autograd knows about one tensor.
struct History {
  Edge origin;  ///< The operation that made it; null for a leaf.

  bool leaf_requires_grad = false;
  Tensor grad;
  std::weak_ptr<Node> accumulator;          ///< Weak, because the accumulator holds the leaf.
  std::weak_ptr<const Tensor> lasting_sum;  ///< Where the graphs that hold it add up `grad`.
};

/// Larger than that of any node so far, and smaller than that of any later one.
uint64_t next_sequence();

/// Uninitialized memory for `leaf`'s gradient.
Tensor empty_sum(const Tensor& leaf);

}  // namespace troupe::autograd
