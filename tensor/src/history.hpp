#pragma once

#include <memory>

#include "troupe/tensor/autograd.hpp"

namespace troupe::autograd {

/// What autograd knows about one tensor.
struct History {
  Edge origin;  ///< The operation that made it; null for a leaf.

  bool leaf_requires_grad = false;
  Tensor grad;
  std::weak_ptr<Node> accumulator;  ///< Weak, because the accumulator holds the leaf.
};

}  // namespace troupe::autograd
