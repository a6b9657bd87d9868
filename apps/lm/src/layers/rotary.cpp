// An error in a frequency grows with the position, so frequencies are rounded where `transformers`
// rounds them. They are made by kernels alone, so that a graph can capture them.

#include "layers/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/transformer.hpp"

namespace troupe::lm {
namespace {

constexpr double full_turn = 2 * std::numbers::pi;

/// The positions in which each pair of features turns by one radian, before any scaling.
Tensor periods_of(const Rotary& rotary, Device device) {
  const Tensor exponents = arange(0, rotary.width, 2, device).to(DType::f32) / rotary.width;
  return pow(rotary.base, exponents.to(DType::f64)).to(DType::f32);
}

Tensor llama3_frequencies(const Rotary& rotary, const Tensor& plain) {
  const Tensor turns = rotary.original_positions / (full_turn / plain);
  const Tensor kept =
      clamp((turns - rotary.low_turns) / (rotary.high_turns - rotary.low_turns), 0, 1);
  return (1 - kept) * plain / rotary.factor + kept * plain;
}

Tensor yarn_frequencies(const Rotary& rotary, const Tensor& periods) {
  const auto width = static_cast<double>(rotary.width);
  const auto pair_with = [&](double turns) {
    const double period = static_cast<double>(rotary.original_positions) / (turns * full_turn);
    return width * std::log(period) / (2 * std::log(rotary.base));
  };
  double first = pair_with(rotary.high_turns);
  double last = pair_with(rotary.low_turns);
  if (rotary.whole_bounds) std::tie(first, last) = std::pair(std::floor(first), std::ceil(last));
  first = std::max(first, 0.0);
  last = std::min(last, width - 1);
  const Tensor pairs = arange(0, rotary.width / 2, 1, periods.device()).to(DType::f32);
  const Tensor kept = 1 - clamp((pairs - first) / (first == last ? 0.001 : last - first), 0, 1);
  return 1 / (rotary.factor * periods) * (1 - kept) + 1 / periods * kept;
}

/// [pairs], or [time, pairs] for a packed batch. Each text's own length chooses its factors, so
/// that its neighbours in a batch do not matter.
Tensor longrope_factors(const Rotary& rotary, const Layout& layout, const Tensor& x) {
  const auto as_tensor = [&](const std::vector<double>& factors) {
    Tensors each;
    for (const double factor : factors) each.push_back(full({}, factor, {DType::f32, x.device()}));
    return stack(each);
  };
  const auto is_long = [&](int64_t length) { return length > rotary.original_positions; };
  if (layout.lengths.empty()) {
    const int64_t cached = layout.cached.value_or(0);
    const int64_t length = cached + x.size(1);
    if (cached > 0 && is_long(cached) != is_long(length)) {
      throw InputError("the rotary positions change after {} tokens, so fill the cache anew there",
                       rotary.original_positions);
    }
    return as_tensor(is_long(length) ? rotary.long_factors : rotary.short_factors);
  }
  Tensors texts;
  for (const int64_t length : layout.lengths) {
    texts.push_back(full({length, 1}, is_long(length), {DType::boolean, x.device()}));
  }
  return where(cat(texts), as_tensor(rotary.long_factors), as_tensor(rotary.short_factors));
}

/// In radians per position.
Tensor frequencies(const Rotary& rotary, const Layout& layout, const Tensor& x) {
  const Tensor periods = periods_of(rotary, x.device());
  switch (rotary.scaling) {
    case Rotary::Scaling::linear:
      return 1 / periods / rotary.factor;
    case Rotary::Scaling::llama3:
      return llama3_frequencies(rotary, 1 / periods);
    case Rotary::Scaling::yarn:
      return yarn_frequencies(rotary, periods);
    case Rotary::Scaling::longrope:
      return 1 / (longrope_factors(rotary, layout, x) * periods);
    default:
      return 1 / periods;
  }
}

}  // namespace

Rotation::Rotation(const Rotary& rotary, const Layout& layout, const Tensor& x) {
  const Tensor angles = layout.positions(x).view({-1, 1}) * frequencies(rotary, layout, x);
  const auto amplified = [&](const Tensor& wave) {
    return rotary.amplitude == 1 ? wave : wave * rotary.amplitude;
  };
  cosines_ = amplified(cos(angles));
  sines_ = amplified(sin(angles));
}

Tensor Rotation::apply(const Tensor& heads) const {
  const int64_t width = 2 * cosines_.size(1);
  if (width == heads.size(3)) return rotate_pairs(heads, cosines_, sines_);
  const Tensors parts = split(heads, {width, heads.size(3) - width}, 3);
  return cat({rotate_pairs(parts[0], cosines_, sines_), parts[1]}, 3);
}

}  // namespace troupe::lm
