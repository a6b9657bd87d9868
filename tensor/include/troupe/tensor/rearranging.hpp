#pragma once

// Copies of a tensor in which its elements are moved or repeated.

#include <cstdint>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Reverses each of `dims`.
Tensor flip(const Tensor& x, const Dims& dims);

/// Moves the entries of `dims[i]` forward by `shifts[i]`, and those at the end round to the start.
/// Without `dims`, one shift moves all the elements in row-major order.
Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims = {});

/// Tiles `x`, `counts[i]` times along dimension i. With more counts than dimensions, `x` first gets
/// leading dimensions of size 1.
Tensor repeat(const Tensor& x, const Dims& counts);

/// What 1 2 3 gets on both sides, for widths of 2.
enum class PadMode : uint8_t {
  constant,   ///< v v | 1 2 3 | v v
  reflect,    ///< 3 2 | 1 2 3 | 2 1. A width is less than the size.
  replicate,  ///< 1 1 | 1 2 3 | 3 3
  circular,   ///< 2 3 | 1 2 3 | 1 2. A width is at most the size.
};

/// `widths` lists what to add before and after the last dimension, then the same for the dimension
/// before it, and so on. A negative width crops. Only `PadMode::constant` takes a `value`, which is
/// a number.
Tensor pad(const Tensor& x, const std::vector<int64_t>& widths, PadMode mode = PadMode::constant,
           const Operand& value = 0);

}  // namespace troupe
