#pragma once

// Small things that the operations share about types and memory layout.

#include <string_view>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// What kernels compute in, for elements of `dtype`: f32, f64 or i64.
constexpr DType compute_type(DType dtype) {
  if (!is_floating(dtype)) return DType::i64;
  return dtype == DType::f64 ? DType::f64 : DType::f32;
}

/// Booleans, then integers, then floating point.
constexpr int category(DType dtype) {
  return is_floating(dtype) ? 2 : static_cast<int>(dtype != DType::boolean);
}

void expect_floating(std::string_view operation, const Tensor& x);
void expect_same_device(std::string_view operation, const Tensor& a, const Tensor& b);
/// Both the type and the device.
void expect_same_options(std::string_view operation, const Tensor& a, const Tensor& b);

/// The type to round the operands of a matrix product or a convolution to, which is also the
/// result's. They are on one device, and of one type unless the precision lets f32 and bf16 mix.
/// Undefined ones, but for the first, are ignored.
DType product_type(std::string_view operation, std::initializer_list<Tensor> operands);

/// Converts `source`, a number or a tensor of `out`'s shape, into `out`. Between two devices it
/// acts like one operation on the current streams of both.
void transfer(const Tensor& out, const Operand& source);

/// Checks that each element of `x` has memory of its own, and notes that they are about to change.
void begin_write(std::string_view operation, const Tensor& x);

/// `index` as i64; it must be i64 or i32.
Tensor as_index(std::string_view operation, const Tensor& index);

/// `x` as [rows, last dimension], a view where possible. A 0-dimensional tensor is [1, 1].
Tensor as_rows(const Tensor& x);

/// `x` itself if its last dimension is contiguous, and otherwise a copy in which it is.
Tensor with_contiguous_rows(const Tensor& x);

/// Uninitialized. A matrix whose rows would all fall into the same few cache sets gets gaps between
/// them, since matmul walks down its columns.
Tensor empty_weight(const Shape& shape, TensorOptions options);

}  // namespace troupe
