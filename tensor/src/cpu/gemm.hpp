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

/// out = scale * a b, added to `out` if `accumulate`. No size is 0, and each matrix has contiguous
/// rows or contiguous columns.
void gemm(const Matrix<float>& out, const Matrix<float>& a, const Matrix<float>& b, bool accumulate,
          float scale = 1);

/// What becomes of a product: out = start + scale * a b. Both have contiguous rows. `start` may be
/// `out`, or repeat one row, or have no data and stand for zeros.
struct Result {
  Matrix<float> out, start;
  float scale = 1;

  Result part(int64_t i, int64_t j, int64_t height, int64_t width) const {
    return {out.part(i, j, height, width), start.part(i, j, height, width), scale};
  }
  /// For further terms, once the first ones are in `out`.
  Result continued() const { return {out, out, scale}; }
};

/// Products on one thread, for x86 with AVX-512. Each adds a result's terms in an order that
/// depends only on their number.
namespace avx512 {

void multiply_packed(const Result& result, const Matrix<float>& a, const Matrix<float>& b);
/// `b` has contiguous columns.
void multiply_streamed(const Result& result, const Matrix<float>& a, const Matrix<float>& b);

}  // namespace avx512

}  // namespace troupe::cpu
