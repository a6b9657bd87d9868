#pragma once

// Troupe's own: not part of the compatibility promise.
//
// An embedding's gradient is zero but for the rows that were looked up. Kept as those rows, it
// spares the memory of a second table, and the passes that would clear it and read it.

#include <optional>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

struct RowGradient {
  Tensor rows;    ///< i64 [n]
  Tensor values;  ///< [n, width]

  /// Adds each row of `values` to its row of `sum`, in order.
  void add_to(const Tensor& sum) const;
  /// As a matrix like `table`.
  Tensor whole(const Tensor& table) const;
};

/// Lets a leaf keep the gradients of `embedding` as rows, for as long as they are few and no other
/// kind arrives. `grad()` makes a matrix of them, with the bits that it would have had anyway;
/// `optim::AdamW` needs none. This acts only on an f32 matrix on the CPU. It is not for a leaf
/// that captured graphs use.
void keep_row_gradient(const Tensor& leaf);

/// The leaf's gradient with each row listed once, if it is still kept as rows.
std::optional<RowGradient> row_gradient(const Tensor& leaf);

/// `optim::sum_of_squares(leaf.grad())`, without making a matrix. Undefined if there is none.
Tensor squared_gradient_norm(const Tensor& leaf);

}  // namespace troupe
