#pragma once

#include "layers/decoder.hpp"

namespace troupe::lm {

/// The turns that the tokens of `x` [batch, time, ...] get for their positions.
class Rotation {
 public:
  Rotation(const Rotary& rotary, const Layout& layout, const Tensor& x);

  /// `heads` is [batch, time, heads, head width].
  Tensor apply(const Tensor& heads) const;

 private:
  Tensor cosines_, sines_;  // [time, rotary width / 2]
};

}  // namespace troupe::lm
