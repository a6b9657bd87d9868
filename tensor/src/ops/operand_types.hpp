#pragma once

// Which types and devices the operations take, and what they compute in.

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
/// Checks both the type and the device.
void expect_same_options(std::string_view operation, const Tensor& a, const Tensor& b);

/// The type to round the operands of a matrix product or a convolution to, which is also the
/// result's type. Throws unless the operands are on one device and of one type; bf16 precision lets
/// f32 and bf16 mix. Undefined operands are ignored, but the first must be defined.
DType product_type(std::string_view operation, std::initializer_list<Tensor> operands);

/// `index` as i64; it must be i64 or i32.
Tensor as_index(std::string_view operation, const Tensor& index);

}  // namespace troupe
