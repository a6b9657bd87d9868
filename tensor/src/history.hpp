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

  bool keeps_rows = false;
  std::vector<RowGradient> row_terms;  ///< Instead of `grad`, in the order of their arrival.

  /// Adds to `row_terms`, or returns false if the gradient has to be a matrix.
  bool keep(const Tensor& leaf, const RowGradient& term);
  /// Turns any `row_terms` into `grad`.
  void gather_rows(const Tensor& leaf);
};

/// Larger than that of any node so far, and smaller than that of any later one.
uint64_t next_sequence();

/// Uninitialized memory for `leaf`'s gradient.
Tensor empty_sum(const Tensor& leaf);

}  // namespace troupe::autograd
