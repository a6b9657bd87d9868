#pragma once

#include <cstring>
#include <initializer_list>
#include <span>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Uninitialized.
Tensor empty(const Shape& shape, TensorOptions options = {});
Tensor full(const Shape& shape, const Operand& value, TensorOptions options = {});
Tensor zeros(const Shape& shape, TensorOptions options = {});
Tensor ones(const Shape& shape, TensorOptions options = {});

/// Contiguous, with `x`'s shape, type and device.
Tensor empty_like(const Tensor& x);
Tensor zeros_like(const Tensor& x);
Tensor ones_like(const Tensor& x);

/// start, start + step, ... up to but without `stop`, as i64.
Tensor arange(int64_t start, int64_t stop, int64_t step = 1, Device device = {});
inline Tensor arange(int64_t stop, Device device = {}) { return arange(0, stop, 1, device); }

Tensor eye(int64_t n, TensorOptions options = {});

/// Copies row-major `bytes` into a new tensor in host memory.
Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype);

/// Copies row-major `values`. Their C++ type is the tensor's: write `1.F` for f32, `1.0` for f64.
template <class T>
Tensor tensor(std::span<const T> values, const Shape& shape = {-1}) {
  const Shape flat{static_cast<int64_t>(values.size())};
  return from_bytes(std::as_bytes(values), flat, dtype_of<T>).view(shape);
}
template <class T>
Tensor tensor(const std::vector<T>& values, const Shape& shape = {-1}) {
  return tensor(std::span<const T>(values), shape);
}
template <class T>
Tensor tensor(std::initializer_list<T> values, const Shape& shape = {-1}) {
  return tensor(std::span<const T>(values.begin(), values.size()), shape);
}

}  // namespace troupe
