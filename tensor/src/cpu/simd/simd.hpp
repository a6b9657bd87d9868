#pragma once

#include <array>
#include <cstdint>

#include "cpu/matrix.hpp"
#include "cpu/simd/map_loop.hpp"
#include "troupe/tensor/fused.hpp"

namespace troupe::cpu {

/// A `RandomDraw`, read from memory.
struct RandomSequence {
  explicit RandomSequence(const RandomDraw& draw)
      : key(static_cast<uint64_t>(*draw.key.data<int64_t>())),
        call(static_cast<uint64_t>(draw.key.data<int64_t>()[1]) + draw.call) {}

  uint64_t key, call;
};

struct NormRow {
  const float* weight = nullptr;
  int64_t width = 0;
  bool centred = true;
};

/// x_scale * (x - centre) + y_scale * y + shift
struct Blend {
  float centre = 0, x_scale = 0, y_scale = 0, shift = 0;
};

/// A strip of a recurrent state is contiguous, and this many vectors wide.
inline constexpr int64_t strip_vectors = 4;
inline constexpr int64_t widest_strip = 64;

/// Adds the outer product of a column and a row to a strip.
struct StateWrite {
  const float* column;
  const float* row;
};

/// `sums` becomes the sum of a strip's rows, each times its weight.
struct StateRead {
  const float* weights;
  float* sums;
};

/// Multiplies a strip by `decay`, writes to it, and then reads it, all in one pass.
template <size_t Writes, size_t Reads>
using StateStep = void(const Matrix<float>& strip, float decay,
                       const std::array<StateWrite, Writes>& writes,
                       const std::array<StateRead, Reads>& reads);

/// The f32 inner loops, compiled for one instruction set. Each works on `n` contiguous elements at
/// any alignment, and treats the last few exactly as it treats the rest. All sets give the same
/// bits.
struct Simd {
  int64_t width;  ///< The floats in a vector.
  MapLoops map;

  double (*sum)(const float* x, int64_t n);
  double (*sum_of_squares)(const float* x, int64_t n);
  double (*centred_dot)(const float* a, float a_centre, const float* b, float b_centre, int64_t n);
  /// `out` is the sum of `rows` rows that are `stride` apart.
  void (*sum_rows)(float* out, const float* x, int64_t rows, int64_t stride, int64_t n);
  /// x *= factors
  void (*multiply)(float* x, const float* factors, int64_t n);
  /// sums += a * b
  void (*add_product)(float* sums, const float* a, const float* b, int64_t n);
  /// x = scale * x + shift
  void (*rescale)(float* x, float scale, float shift, int64_t n);
  void (*blend)(float* out, const float* x, const float* y, Blend how, int64_t n);
  /// For `heads` heads of `n` pairs each. `direction` is 1, or -1 to turn back.
  void (*rotate_pairs)(float* out, const float* x, int64_t heads, const float* cosines,
                       const float* sines, float direction, int64_t n);
  void (*to_bf16)(BFloat16* out, const float* x, int64_t n);

  /// Numbers [first, first + n) of the sequence.
  void (*uniform)(float* out, RandomSequence sequence, int64_t first, int64_t n);
  void (*normal)(float* out, RandomSequence sequence, int64_t first, int64_t n);
  /// Turns uniform numbers into what dropout multiplies by.
  void (*to_dropout_mask)(float* x, float p, int64_t n);

  Normalizer (*normalizer)(const float* x, int64_t n);
  /// In place, down each column of `x`, which is contiguous and a whole number of vectors wide. It
  /// writes each column's `Normalizer`.
  void (*softmax_columns)(const Matrix<float>& x, float* peaks, float* log_masses);
  /// Turns `scores` into the weights, and the weights' gradient into the scores' gradient.
  void (*softmax_columns_backward)(const Matrix<float>& scores, float* grad, const float* peaks,
                                   const float* log_masses);
  /// out = scale * softmax(x)
  void (*scaled_softmax)(float* out, const float* x, Normalizer normalizer, float scale, int64_t n);

  void (*norm)(NormRow row, const float* x, const float* bias, float eps, float* out,
               float* statistics);
  /// Adds to `grad_affine`, which is the weight's gradient and then the bias's.
  void (*norm_backward)(NormRow row, const float* x, const float* statistics, const float* grad,
                        float* grad_x, float* grad_affine);

  StateStep<1, 2>* write_and_read_twice;
  StateStep<2, 1>* write_twice_and_read;

  void (*adamw)(float* parameter, const float* grad, float* mean, float* mean_square,
                const float* scalars, int64_t n);
};

/// The loops for the best instruction set that this processor has.
const Simd& simd();

}  // namespace troupe::cpu
