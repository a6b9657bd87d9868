// An error in a frequency grows with the position, so frequencies are rounded where `transformers`
// rounds them.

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
Tensor periods_of(const Rotary& rotary) {
  const Tensor exponents = arange(0, rotary.width, 2).to(DType::f32) / rotary.width;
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
  const Tensor pairs = arange(0, rotary.width / 2).to(DType::f32);
  const Tensor kept = 1 - clamp((pairs - first) / (first == last ? 0.001 : last - first), 0, 1);
  return 1 / (rotary.factor * periods) * (1 - kept) + 1 / periods * kept;
}

Tensor longrope_frequencies(const std::vector<double>& factors, const Tensor& periods) {
  return 1 / (tensor(factors).to(DType::f32) * periods);
}

Tensor scaled_frequencies(const Rotary& rotary, const Tensor& periods) {
  switch (rotary.scaling) {
    case Rotary::Scaling::linear:
      return 1 / periods / rotary.factor;
    case Rotary::Scaling::llama3:
      return llama3_frequencies(rotary, 1 / periods);
    case Rotary::Scaling::yarn:
      return yarn_frequencies(rotary, periods);
    case Rotary::Scaling::longrope:
      return longrope_frequencies(rotary.short_factors, periods);
    default:
      return 1 / periods;
  }
}

}  // namespace

RotaryFrequencies::RotaryFrequencies(const Rotary& rotary) : rotary_(rotary) {
  const UseStream at_once(default_stream());
  const Tensor periods = periods_of(rotary);
  plain_ = scaled_frequencies(rotary, periods).to_vector<float>();
  if (rotary.scaling == Rotary::Scaling::longrope) {
    for_long_texts_ = longrope_frequencies(rotary.long_factors, periods).to_vector<float>();
  }
}

// Each text's own length chooses its frequencies, so that its neighbours in a batch do not matter.
Tensor RotaryFrequencies::of(const Layout& layout, const Tensor& x) const {
  const auto on_device = [&](const std::vector<float>& values) {
    return tensor(values).to(x.device());
  };
  if (for_long_texts_.empty()) return on_device(plain_);
  const auto is_long = [&](int64_t length) { return length > rotary_.original_positions; };
  Tensors texts;
  const auto add_text = [&](int64_t tokens, int64_t text_length) {
    texts.push_back(full({tokens, 1}, is_long(text_length), {DType::boolean, x.device()}));
  };
  if (layout.cache != nullptr) {
    for (const Segment& part : layout.cache->group().segments)
      add_text(part.length, part.text_length);
  }
  for (const int64_t length : layout.lengths) add_text(length, length);
  if (texts.empty()) return on_device(is_long(x.size(1)) ? for_long_texts_ : plain_);
  return where(cat(texts), on_device(for_long_texts_), on_device(plain_));
}

Rotation::Rotation(const RotaryFrequencies& frequencies, const Layout& layout, const Tensor& x) {
  const Rotary& rotary = frequencies.rotary();
  GenerationCache::Waves unshared;
  GenerationCache::Waves& waves = layout.cache != nullptr ? layout.cache->waves(rotary) : unshared;
  if (!waves.cosines.defined()) {
    const Tensor angles = layout.positions(x).view({-1, 1}) * frequencies.of(layout, x);
    const auto amplified = [&](const Tensor& wave) {
      return rotary.amplitude == 1 ? wave : wave * rotary.amplitude;
    };
    waves.cosines = amplified(cos(angles));
    waves.sines = amplified(sin(angles));
  }
  cosines_ = waves.cosines;
  sines_ = waves.sines;
}

Tensor Rotation::apply(const Tensor& heads) const {
  const int64_t width = 2 * cosines_.size(1);
  if (width == heads.size(3)) return rotate_pairs(heads, cosines_, sines_);
  const Tensors parts = split(heads, {width, heads.size(3) - width}, 3);
  return cat({rotate_pairs(parts[0], cosines_, sines_), parts[1]}, 3);
}

}  // namespace troupe::lm
