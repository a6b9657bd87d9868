#pragma once

#include <atomic>
#include <memory>

#include "troupe/tensor/sweep.hpp"

namespace troupe::autograd {

/// What autograd knows about one tensor.
struct History {
  Edge origin;  ///< The operation that made it; null for a leaf.

  bool leaf_requires_grad = false;
  Tensor grad;
  std::weak_ptr<Node> accumulator;           ///< Weak, because the accumulator holds the leaf.
  std::weak_ptr<const Tensor> graph_buffer;  ///< Where captured graphs add up `grad`.
  std::weak_ptr<void> optimizer;  ///< The last optimizer that was given this very tensor.
  int64_t muon_matrices = 1;      ///< See `optim::set_muon_matrices`.
  std::atomic<ContextGradient> context_gradient = ContextGradient::none;
  std::atomic<bool> is_fetched_copy = false;

  // These two apply to a tensor that is itself a gradient.
  bool is_graph_memory = false;  ///< A later replay overwrites it.
  Tensor condition;              ///< See conditional_gradient.hpp.

  bool keeps_rows = false;
  std::vector<RowGradient> row_terms;  ///< Instead of `grad`, in the order of their arrival.

  /// Adds to `row_terms`, or returns false if the gradient has to be a matrix.
  bool keep(const Tensor& leaf, const RowGradient& term);
  /// Turns any `row_terms` into `grad`.
  void gather_rows(const Tensor& leaf);
};

/// A sequence number above that of every node so far, and below that of every later node.
uint64_t next_sequence();

/// `leaf.grad()` without moving it out of a graph's memory, for use before the next replay.
const Tensor& peek_grad(const Tensor& leaf);

/// Uninitialized memory for `leaf`'s gradient.
Tensor empty_sum(const Tensor& leaf);

}  // namespace troupe::autograd
