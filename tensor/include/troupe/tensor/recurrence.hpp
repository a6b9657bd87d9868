#pragma once

// The steps of linear attention, whose memory of a text is a state of fixed size. In each,
// `lengths` are those of packed sequences, as in `AttentionOptions`.

#include <cstdint>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Filters each channel of `x` [batch, time, channels] with its row of `taps` [channels, size]. The
/// last tap weighs the present, and the others the steps before it in the same sequence.
Tensor causal_convolution(const Tensor& x, const Tensor& taps,
                          const std::vector<int64_t>& lengths = {});

/// The queries and keys may have fewer heads than the rest, by a whole factor g. Head h then uses
/// their head h / g.
struct DeltaRuleInputs {
  Tensor query, key;  ///< [batch, time, heads, key width]
  Tensor value;       ///< [batch, time, heads, value width]
  Tensor log_decay;   ///< [batch, time, heads]
  Tensor strength;    ///< [batch, time, heads]
};

/// The gated delta rule of Yang, Kautz and Hatamizadeh (2024). Each head has a matrix S that starts
/// at zero, and each step does
///
///     S = exp(log_decay) S
///     S = S + strength key (value - S^T key)^T
///     result = S^T query
///
/// The result has the value's shape and type. The state is never narrower than f32.
Tensor gated_delta_rule(const DeltaRuleInputs& inputs, const std::vector<int64_t>& lengths = {});

/// Goes on from `state`, which is [batch, heads, key width, value width] or undefined for zeros,
/// and replaces it by a new tensor. It records nothing for backward.
Tensor continue_delta_rule(const DeltaRuleInputs& inputs, Tensor& state);

}  // namespace troupe
