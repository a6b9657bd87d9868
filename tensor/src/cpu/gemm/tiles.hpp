#pragma once

#include <cstdint>

#include "cpu/blocking.hpp"
#include "cpu/gemm/gemm.hpp"

namespace troupe::cpu {

inline constexpr int64_t run_terms = 256;
/// The rows of results that stay in registers together.
inline constexpr int64_t tile_height = 6;

/// Asks the memory for a factor's cache lines, a few at a time, so that they arrive during other
/// work.
class Prefetcher {
 public:
  Prefetcher() = default;
  /// `calls` calls of `fetch_some` cover all of `x`.
  Prefetcher(const Factor& x, int64_t calls);

  void fetch_some() {
    constexpr int64_t cache_line = 64;
    const int64_t end = std::min(next_line_ + lines_per_call_, lines_);
    for (int64_t i = next_line_; i < end; ++i) {
      const std::byte* line = first_ + i * line_bytes_;
      for (int64_t at = 0; at < last_byte_; at += cache_line) __builtin_prefetch(line + at, 0, 2);
      __builtin_prefetch(line + last_byte_, 0, 2);
    }
    next_line_ = end;
  }

 private:
  const std::byte* first_ = nullptr;
  int64_t line_bytes_ = 0, last_byte_ = 0;
  int64_t lines_ = 0, lines_per_call_ = 0, next_line_ = 0;
};

/// Computes one run of terms for at most `panel_width` columns. `b` has contiguous rows, which can
/// be read to the end of their last vector. Each tile calls `next.fetch_some()`.
using MultiplyPanel = void (*)(const Result& result, const Matrix<float>& a, const Matrix<float>& b,
                               Prefetcher& next);

/// For factors whose terms are in pairs of bf16; see pairs.inc.
struct PairKernels {
  /// Rounds `from`, and joins its terms. `to` may be the same memory with the same stride. The
  /// number `padding` completes an odd last pair.
  using Join = void (*)(Matrix<float> to, Matrix<float> from, float padding);

  Join pair_rows, pair_columns;
  MultiplyPanel multiply_panel;
};

/// The left factor of a product with few rows, in f32. All rows of one run of terms come before the
/// next run's, and rows of zeros fill the last group.
struct FewRows {
  static constexpr int64_t most = 16;
  static constexpr int64_t group = 8;  ///< The most rows that meet `b` together.
  static constexpr int64_t stride = spread_stride(run_terms);

  float* data;
  int64_t rows, padded_rows;

  float* at(int64_t row, int64_t term) const {
    return data + (term / run_terms * padded_rows + row) * stride + term % run_terms;
  }
};

/// The product's inner loops, compiled for one instruction set.
struct TileKernels {
  int64_t vector_width;
  int64_t panel_width;  ///< The columns of results that stay in registers together.

  /// `widen`, on one thread.
  void (*widen)(const Matrix<float>& to, const Factor& from);
  MultiplyPanel multiply_panel;
  /// The whole product, but only for as many of the first columns as suit the vectors. It returns
  /// their number, which may be 0. Unless `b` lies by columns, `a` has one row.
  int64_t (*multiply_few_rows)(const Result& result, const FewRows& a, const Factor& b);
  const PairKernels* pairs;  ///< Null unless the processor is faster with them.
};

/// The loops for the best instruction set that this processor has.
const TileKernels& tile_kernels();

}  // namespace troupe::cpu
