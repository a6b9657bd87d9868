#pragma once

// Helpers that the operations share, for memory layouts and for writing to elements.

#include <string_view>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Converts `source`, a number or a tensor of `out`'s shape, into `out`. Between two devices it
/// acts like one operation on the current streams of both.
void transfer(const Tensor& out, const Operand& source);

/// Checks that each element of `x` has memory of its own, and notes that they are about to change.
void begin_write(std::string_view operation, const Tensor& x);

/// `x` as [rows, last dimension], a view where possible. A 0-dimensional tensor is [1, 1].
Tensor as_rows(const Tensor& x);

/// `x` itself if its last dimension is contiguous, and otherwise a copy in which it is.
Tensor with_contiguous_rows(const Tensor& x);

/// Uninitialized. On the CPU, a matrix whose rows would all fall into the same few cache sets gets
/// gaps between them, since matmul walks down its columns.
Tensor empty_weight(const Shape& shape, TensorOptions options);

}  // namespace troupe
