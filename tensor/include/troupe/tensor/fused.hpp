#pragma once

// Troupe's own: not part of the compatibility promise.
//
// Optional kernels that do the work of several general ones in one pass over memory. Each has a
// composed fallback, which is its reference in the tests. Unless a comment says otherwise, tensors
// are contiguous and of one floating-point type.
//
// The kernels for bf16 compute and add in f32, and round what they write. Tensors marked "wide" are
// f32 even when the others are bf16. `adamw` and `sum_of_squares` are never called for bf16.

#include <array>
#include <cstdint>
#include <vector>

#include "troupe/tensor/groups.hpp"
#include "troupe/tensor/random_draw.hpp"
#include "troupe/tensor/recurrence.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

struct NormArgs {
  Tensor x;             ///< [rows, width]
  Tensor weight;        ///< [width], wide
  Tensor statistics;    ///< [rows, 2], wide: mean and 1 / deviation. The forward pass writes it.
  bool centred = true;  ///< False for RMSNorm, which takes the mean as 0.
  double eps = 0;
};

/// A softmax's log-sum-exp in two parts, because their sum would round the second away where the
/// scores are large. The weight of a score x is exp((x - peak) - log_mass).
struct Normalizer {
  float peak = 0;      ///< The largest score.
  float log_mass = 0;  ///< log(sum(exp(x - peak)))
};

/// [batch, heads, time, features] each, with contiguous features and any other strides. The key
/// and the value have 1 / g of the query's heads, and query head h uses their head h / g. Their
/// gradients have their shapes, and are sums over the g query heads.
struct AttentionInputs {
  Tensor query, key, value;
};

struct AttentionArgs {
  AttentionInputs inputs;
  /// Laid out like an input. Only the forward pass has `out`; it writes `out` and `normalizers`.
  Tensor out;
  Tensor normalizers;  ///< [batch, heads, queries, 2], wide: each a `Normalizer`
  bool causal = false;
  int64_t window = 0;  ///< As in `AttentionOptions`, and less than the keys.
  double scale = 1;
  double dropout = 0;
  RandomDraw draw;  ///< Covers [batch, heads, queries, keys]; unused without dropout.
};

/// Attention in bf16 and without dropout, over as many keys as queries.
struct FlashAttentionArgs {
  AttentionInputs inputs;
  /// Optional: the sequences that lie end to end in a batch of one.
  std::vector<int64_t> lengths;
  bool causal = false;
  int64_t window = 0;
  double scale = 1;
  // The forward pass writes these two, and the backward pass reads them.
  Tensor out;         ///< Laid out like an input.
  Tensor statistics;  ///< [batch, heads, queries, 1], wide: each query's log-sum-exp.
};

struct RotationArgs {
  Tensor x;               ///< [batch, time, heads, features]
  Tensor cosines, sines;  ///< [time, features / 2], wide
  bool inverse = false;
};

struct CrossEntropyArgs {
  Tensor logits;       ///< [rows, classes]
  Tensor targets;      ///< i64 [rows]
  Tensor normalizers;  ///< [rows, 2], wide: each a `Normalizer`. The forward pass writes it.
  int64_t ignore_index = 0;
};

/// How a window moves along one dimension.
struct WindowAxis {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  /// The distance that the dilated window covers, from its first element to its last.
  int64_t span() const { return (size - 1) * dilation + 1; }
};

/// The window's vertical axis, and then its horizontal axis.
using Window = std::array<WindowAxis, 2>;

/// The kernel computes the part that is `wanted` from the other two. If the input or the weight is
/// wanted, the kernel writes that part's gradient, and `output` holds the output's gradient. No
/// part is empty.
struct ConvolutionArgs {
  enum Part : uint8_t {
    input,   ///< [batch, in, height, width]
    weight,  ///< [out, in / groups, window height, window width]
    output,  ///< [batch, out, output height, output width]
  };

  std::array<Tensor, 3> parts;
  Part wanted = output;
  Window window;
  int64_t groups = 1;
  /// Whether all parts have their second dimension innermost in memory. Only for a device that
  /// `prefers_channels_last`.
  bool channels_last = false;
};

/// `parameter`, `grad`, `mean` and `mean_square` are [rows, columns], with contiguous rows and any
/// row stride.
struct AdamWArgs {
  /// Positions in `scalars`. They are in device memory so that a replayed graph sees new values.
  enum Scalar : uint8_t {
    grad_scale,
    decay,       ///< 1 - lr * weight_decay
    rate1,       ///< 1 - beta1
    rate2,       ///< 1 - beta2
    step_size,   ///< lr / (1 - beta1^t)
    correction,  ///< 1 / sqrt(1 - beta2^t)
    eps
  };

  Tensor parameter, grad, mean, mean_square;
  Tensor scalars;
  /// Only on the CPU, and optional: i64 [rows], the row of `grad` that each row takes.
  Tensor grad_rows;
};

struct BatchNormArgs {
  Tensor x;               ///< [batch, channels, positions]
  Tensor gain;            ///< One element per channel, like `mean` and `variance`.
  Tensor mean, variance;  ///< The forward pass writes them. The variance is the biased one.
  double eps = 0;
};

/// out = start + rows weights, where each group of rows has its own weights. All is f32 but for
/// `ends`, and on the CPU for `weights`, which may be of any type that `linear` takes.
struct GroupedProductArgs {
  Tensor out;      ///< [rows, n]
  Tensor rows;     ///< [rows, k]
  Tensor weights;  ///< [groups, k, n], or [groups, n, k] if `transposed`, with any row stride.
  bool transposed = false;
  Tensor ends;   ///< As in `Groups`.
  Tensor start;  ///< Optional.
  bool rounded =
      false;  ///< Whether the rows hold bf16 values, and the weights are rounded to such.
};

/// The tensors of `DeltaRuleInputs`, with the batch and the time as one dimension.
struct DeltaRuleArgs {
  Tensor query, key, value;
  Tensor decay;  ///< Not its logarithm.
  Tensor strength;
  Tensor errors;  ///< Each step's value - S^T key. The forward pass writes it.
  std::vector<int64_t> lengths;
  /// Optional: [sequences, heads, key width, value width]. The forward pass reads and writes it.
  Tensor state;
};

struct CausalFilterArgs {
  Tensor x;     ///< [steps, channels]
  Tensor taps;  ///< [size, channels]
  std::vector<int64_t> lengths;
  bool reverse = false;  ///< Whether the taps reach forward in time, as they do for a gradient.
};

/// Optional f32 kernels, for a device that does better a step at a time than in large products.
class RecurrenceKernels {
 public:
  RecurrenceKernels() = default;
  RecurrenceKernels(const RecurrenceKernels&) = delete;
  RecurrenceKernels& operator=(const RecurrenceKernels&) = delete;
  virtual ~RecurrenceKernels() = default;

  virtual void causal_filter(const CausalFilterArgs& args, const Tensor& out) = 0;
  virtual void delta_rule(const DeltaRuleArgs& args, const Tensor& out) = 0;
  /// The gradients of the queries and the keys have as many heads as the values.
  virtual void delta_rule_backward(const DeltaRuleArgs& args, const Tensor& grad,
                                   const DeltaRuleInputs& grads) = 0;
};

/// Optional f32 kernels, for a device on which the general kernels are slow at images.
class ImageKernels {
 public:
  ImageKernels() = default;
  ImageKernels(const ImageKernels&) = delete;
  ImageKernels& operator=(const ImageKernels&) = delete;
  virtual ~ImageKernels() = default;

  virtual void batch_norm(const BatchNormArgs& args, const Tensor& shift, const Tensor& out) = 0;
  /// `grad_affine` is [2, channels]: the gradients of the gain and of the shift.
  virtual void batch_norm_backward(const BatchNormArgs& args, const Tensor& grad,
                                   const Tensor& grad_x, const Tensor& grad_affine) = 0;

  /// `pixels` is i64 in `out`'s shape: where in its plane, in row-major order, each value was. The
  /// window has no dilation. NaN counts as the largest value, and the first of equal values wins.
  virtual void max_pool(const Tensor& images, const Window& window, const Tensor& out,
                        const Tensor& pixels) = 0;
};

/// Optional kernels, for a device whose speed is bound by its memory. Such a device's `norm` and
/// `norm_backward` also take an f32 `x` with an `out` or a `grad` in bf16, an undefined `bias`, and
/// an undefined `grad_affine`.
class TransformerKernels {
 public:
  TransformerKernels() = default;
  TransformerKernels(const TransformerKernels&) = delete;
  TransformerKernels& operator=(const TransformerKernels&) = delete;
  virtual ~TransformerKernels() = default;

  /// Whether the next two take such shapes. `out` and `statistics` may be undefined.
  virtual bool has_flash_attention(const FlashAttentionArgs& args) const = 0;
  virtual void flash_attention(const FlashAttentionArgs& args) = 0;
  virtual void flash_attention_backward(const FlashAttentionArgs& args, const Tensor& grad,
                                        const AttentionInputs& grad_inputs) = 0;

  /// All have one shape. `gate` and `up` may have any strides.
  virtual void swiglu_backward(const Tensor& gate, const Tensor& up, const Tensor& grad,
                               const Tensor& grad_gate, const Tensor& grad_up) = 0;
};

class FusedKernels {
 public:
  FusedKernels() = default;
  FusedKernels(const FusedKernels&) = delete;
  FusedKernels& operator=(const FusedKernels&) = delete;
  virtual ~FusedKernels() = default;

  /// `bias` is wide.
  virtual void norm(const NormArgs& args, const Tensor& bias, const Tensor& out) = 0;
  /// `grad_affine` is [2, width] and wide: the gradients of the weight and of the bias.
  virtual void norm_backward(const NormArgs& args, const Tensor& grad, const Tensor& grad_x,
                             const Tensor& grad_affine) = 0;

  virtual void attention(const AttentionArgs& args) = 0;
  virtual void attention_backward(const AttentionArgs& args, const Tensor& grad,
                                  const AttentionInputs& grad_inputs) = 0;

  virtual void rotate_pairs(const RotationArgs& args, const Tensor& out) = 0;

  /// `losses` and `grad` are [rows], and wide.
  virtual void cross_entropy(const CrossEntropyArgs& args, const Tensor& losses) = 0;
  virtual void cross_entropy_backward(const CrossEntropyArgs& args, const Tensor& grad,
                                      const Tensor& grad_logits) = 0;

  /// For a convolution in `type` with so many channels in and out, for each group.
  virtual bool prefers_channels_last(DType /*type*/, int64_t /*in*/, int64_t /*out*/) const {
    return false;
  }
  virtual void convolution(const ConvolutionArgs& args) = 0;

  /// `choices` is i64, and `groups` holds zeros.
  virtual void sort_into_groups(const Tensor& choices, const Groups& groups) = 0;
  virtual void grouped_product(const GroupedProductArgs& args) = 0;
  /// For each group, the transpose of its rows of `a` times its rows of `b`, all in f32. `sums` is
  /// [groups, m, n], with any row stride.
  virtual void grouped_outer_product(const Tensor& sums, const Tensor& a, const Tensor& b,
                                     const Tensor& ends, bool accumulate) = 0;

  virtual void adamw(const AdamWArgs& args) = 0;
  /// From [rows, columns], with contiguous rows and any row stride, to f64 [rows].
  virtual void sum_of_squares(const Tensor& x, const Tensor& out) = 0;
};

}  // namespace troupe
