#pragma once

// Troupe's own: not part of the compatibility promise.
//
// A sparse gradient for embeddings. An embedding's gradient is zero except in the rows that were
// looked up. Keeping only those rows saves the memory of a second table, and the passes that would
// clear and read that table.

#include <optional>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

struct RowGradient {
  Tensor rows;    ///< i64 [n]
  Tensor values;  ///< [n, width]

  /// Adds each row of `values` to its row of `sum`, in order.
  void add_to(const Tensor& sum) const;
  /// The gradient as a dense matrix like `table`.
  Tensor whole(const Tensor& table) const;
};

/// Lets a leaf keep the gradients of `embedding` as rows, for as long as the rows are few and no
/// dense gradient arrives. `grad()` turns the rows into a dense matrix, with the bits that it would
/// have had anyway; `optim::AdamW` works on the rows directly. This acts only on an f32 matrix on
/// the CPU. Do not call it for a leaf that captured graphs use.
void keep_row_gradient(const Tensor& leaf);

/// The leaf's gradient with each row listed once, if it is still kept as rows.
std::optional<RowGradient> row_gradient(const Tensor& leaf);

/// `optim::sum_of_squares(leaf.grad())`, without making a dense matrix. Undefined if the leaf has
/// no gradient.
Tensor squared_gradient_norm(const Tensor& leaf);

}  // namespace troupe
