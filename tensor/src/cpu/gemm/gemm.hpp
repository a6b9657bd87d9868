#pragma once

// The matrix product. A result's terms add in runs of 256: each run from zero and in order, by
// fused multiply-adds, and then the runs in order. Nothing else decides its bits: not the vector
// width, the threads, the operands' layouts, nor the other rows and columns. A product of two bf16
// factors takes subnormal numbers for zeros, as the processors' instructions for bf16 do.

#include <cstddef>

#include "cpu/matrix.hpp"

namespace troupe::cpu {

/// An operand of a product, as it is stored: in lines of contiguous f32, f16, bf16 or quantized
/// blocks. Sizes and positions count numbers, not blocks.
struct Factor {
  const std::byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0, columns = 0;
  int64_t line_bytes = 0;   ///< From one line to the next.
  bool by_columns = false;  ///< Whether the lines are the columns.
  bool rounded = false;     ///< Whether its numbers are rounded to bf16 as they are read.
  int64_t skipped = 0;      ///< The numbers at the start of each line that are left out.

  Factor() = default;
  /// `x` has contiguous rows or contiguous columns.
  Factor(const Matrix<float>& x);
  /// Likewise for matrix number `index` of those in `x`'s last two dimensions.
  static Factor of(const Tensor& x, int64_t index = 0);

  bool is_bf16() const { return dtype == DType::bf16 || rounded; }
  int64_t lines() const { return by_columns ? columns : rows; }
  int64_t line_length() const { return by_columns ? rows : columns; }

  Factor transposed() const {
    Factor result = *this;
    std::swap(result.rows, result.columns);
    result.by_columns = !by_columns;
    return result;
  }

  /// At most `height` by `width`, from element (i, j).
  Factor part(int64_t i, int64_t j, int64_t height, int64_t width) const {
    Factor result = *this;
    result.data += (by_columns ? j : i) * line_bytes;
    result.skipped += by_columns ? i : j;
    result.rows = std::min(height, rows - i);
    result.columns = std::min(width, columns - j);
    return result;
  }
};

/// Where a product goes: out = start + scale * a b. `out` and `start` have contiguous rows. `start`
/// may be `out`, or repeat one row, or have no data and stand for zeros.
struct Result {
  Matrix<float> out, start{};
  float scale = 1;

  Result part(int64_t i, int64_t j, int64_t height, int64_t width) const {
    return {out.part(i, j, height, width), start.part(i, j, height, width), scale};
  }
  /// For further terms, once the first ones are in `out`.
  Result continued() const { return {out, out, scale}; }
};

/// No size is 0. It uses the calling thread's budget of threads.
void gemm(const Result& result, const Factor& a, const Factor& b);

/// Copies `from` into `to`, which has contiguous rows.
void widen(const Matrix<float>& to, const Factor& from);

}  // namespace troupe::cpu
