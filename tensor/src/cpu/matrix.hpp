#pragma once

#include <algorithm>
#include <cstdint>

#include "troupe/tensor/tensor.hpp"

namespace troupe::cpu {

/// The element at which matrix number `index` of `x`'s last two dimensions starts.
inline int64_t matrix_offset(const Tensor& x, int64_t index) {
  int64_t offset = 0;
  for (int d = x.rank() - 3; d >= 0; --d) {
    offset += index % x.size(d) * x.stride(d);
    index /= x.size(d);
  }
  return offset;
}

/// Memory seen as a matrix. It owns nothing.
template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns;
  int64_t row_stride, column_stride = 1;

  /// Matrix number `index` of those in `x`'s last two dimensions, in row-major order.
  static Matrix of(const Tensor& x, int64_t index = 0) {
    return {x.data<T>() + matrix_offset(x, index), x.size(-2), x.size(-1), x.stride(-2),
            x.stride(-1)};
  }

  T* row(int64_t i) const { return data + i * row_stride; }
  T& operator()(int64_t i, int64_t j) const { return row(i)[j * column_stride]; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Matrix slice(int64_t first, int64_t count) const {
    return {row(first), count, columns, row_stride, column_stride};
  }
  /// At most `height` by `width`, from element (i, j). A matrix without data stays so.
  Matrix part(int64_t i, int64_t j, int64_t height, int64_t width) const {
    if (data == nullptr) return *this;
    return {&(*this)(i, j), std::min(height, rows - i), std::min(width, columns - j), row_stride,
            column_stride};
  }
};

}  // namespace troupe::cpu
