#pragma once

#include <array>
#include <cstdint>

#include "kernels/elements.cuh"
#include "layout.hpp"

namespace troupe::gpu {

/// Cuts `K` operands of one shape into runs of up to `N` elements along the last dimension.
/// Adjacent threads take adjacent runs, so their accesses coalesce wherever that dimension is
/// contiguous.
template <int K, int N = pack_size>
class Walk {
 public:
  struct Step {
    std::array<Run, K> runs;
    int64_t position;  ///< Of the first element, in row-major order.
  };

  /// Empty strides stand for an operand that does not move.
  Walk(Shape shape, std::array<Strides, K> strides) {
    merge_dimensions(shape, strides);
    rank_ = shape.size();
    for (int d = 0; d < rank_; ++d) {
      sizes_[d] = shape[rank_ - 1 - d];
      for (int k = 0; k < K; ++k) strides_[d][k] = strides[k][rank_ - 1 - d];
    }
    steps_per_row_ = ceil_div(sizes_[0], N);
    steps_ = steps_per_row_ * shape.slice(0, rank_ - 1).product();
  }

  constexpr int64_t steps() const { return steps_; }

  __device__ Step operator[](int64_t i) const {
    int64_t row = rank_ == 1 ? 0 : i / steps_per_row_;
    const int64_t column = (i - row * steps_per_row_) * N;
    Step step{{}, row * sizes_[0] + column};
    for (int k = 0; k < K; ++k) {
      step.runs[k] = {column * strides_[0][k], sizes_[0] - column, strides_[0][k]};
    }
    for (int d = 1; d < rank_; ++d) {
      const int64_t outer = d + 1 == rank_ ? 0 : row / sizes_[d];
      for (int k = 0; k < K; ++k) step.runs[k].first += (row - outer * sizes_[d]) * strides_[d][k];
      row = outer;
    }
    return step;
  }

 private:
  int rank_;
  int64_t steps_per_row_, steps_;
  std::array<int64_t, max_rank> sizes_{};  // The last dimension comes first.
  std::array<std::array<int64_t, K>, max_rank> strides_{};
};

}  // namespace troupe::gpu
