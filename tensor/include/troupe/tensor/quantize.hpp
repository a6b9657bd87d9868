#pragma once

// Frozen weights in blocks of 32. A matrix [rows, columns] becomes a tensor [rows, columns / 32] of
// `DType::q8` or `DType::q4`. A weight is its block's scale times a small integer, which is exact in
// f32.

#include <array>
#include <cstdint>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Weight i is `scale * levels[i]`.
struct Q8Block {
  Half scale;
  std::array<int8_t, quantization_block> levels;
};

/// Weight i is `scale * q4_levels[code]`. Its code is the low half of `codes[i]`, or from 16 on the
/// high half of `codes[i - 16]`.
struct Q4Block {
  Half scale;
  std::array<uint8_t, quantization_block / 2> codes;
};

/// The levels lie closer together near zero, where most weights are.
inline constexpr std::array<int8_t, 16> q4_levels{-127, -101, -80, -62, -46, -32, -19, -6,
                                                  6,    18,   31,  45,  60,  77,  96,  120};

static_assert(sizeof(Q8Block) == size_of(DType::q8) && sizeof(Q4Block) == size_of(DType::q4));

}  // namespace troupe
