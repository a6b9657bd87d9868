#pragma once

#include "layers/decoder.hpp"

namespace troupe::lm {

/// By how many radians each pair of features turns per position. The host computes them, once.
class RotaryFrequencies {
 public:
  explicit RotaryFrequencies(const Rotary& rotary);

  /// On the device of `x` [batch, time, ...]: [pairs], or for LongRoPE maybe [time, pairs].
  Tensor of(const Layout& layout, const Tensor& x) const;
  const Rotary& rotary() const { return rotary_; }

 private:
  Rotary rotary_;
  // Not tensors, since a graph on a GPU may not read an earlier tensor on the host.
  std::vector<float> plain_;
  std::vector<float> for_long_texts_;  // Only LongRoPE has them.
};

/// The turns that the tokens of `x` [batch, time, ...] get for their positions.
class Rotation {
 public:
  Rotation(const RotaryFrequencies& frequencies, const Layout& layout, const Tensor& x);

  /// `heads` is [batch, time, heads, head width].
  Tensor apply(const Tensor& heads) const;

 private:
  Tensor cosines_, sines_;  // [time, rotary width / 2]
};

}  // namespace troupe::lm
