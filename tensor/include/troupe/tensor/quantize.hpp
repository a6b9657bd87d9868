#pragma once

// Frozen weights in blocks of 32. A matrix [rows, columns] becomes a tensor [rows, columns / 32] of
// `DType::q8` or `DType::q4`. A weight is its block's scale times a small integer, which is exact
// in f32.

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

/// The levels lie closer together near zero, where most weights are. They were fitted to a trained
/// Llama's projections by Lloyd's algorithm.
inline constexpr std::array<int8_t, 16> q4_levels{-127, -94, -73, -56, -42, -29, -17, -5,
                                                  6,    17,  28,  41,  55,  71,  89,  112};

static_assert(sizeof(Q8Block) == size_of(DType::q8) && sizeof(Q4Block) == size_of(DType::q4));

/// Rounds floating-point `weights` [..., 32 n] to [..., n] blocks of `type`. The CPU does that,
/// with the same bits on every machine. A weight that is not finite, or too large for an f16 scale,
/// is an `InputError` from the kernel.
///
/// Blocks can be viewed, copied and sent, and can be the frozen weight of `linear`, `affine` and
/// `embedding`. Any other operation on them is a `TypeError`.
Tensor quantize(const Tensor& weights, DType type);

/// The weights that `blocks` stand for, in f32. Quantizing those again changes none of them.
Tensor dequantize(const Tensor& blocks);

/// Troupe's own: the values of a weight in `type`, however it is stored. It records nothing.
Tensor weight_as(const Tensor& weight, DType type);

/// A copy of `matrix` in `type`, which may be quantized, with the padding that a parameter has.
Tensor frozen_copy(const Tensor& matrix, DType type);

}  // namespace troupe
