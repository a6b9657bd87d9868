#pragma once

#include "cpu/matrix.hpp"

namespace troupe::cpu {

/// out = scale * a b, added to `out` if `accumulate`. No size is 0, and each matrix has contiguous
/// rows or contiguous columns.
void gemm(const Matrix<float>& out, const Matrix<float>& a, const Matrix<float>& b, bool accumulate,
          float scale = 1);

/// Where a product goes: out = start + scale * a b. `out` and `start` have contiguous rows. `start`
/// may be `out`, or repeat one row, or have no data and stand for zeros.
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
