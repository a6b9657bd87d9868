#include "layers/delta_net.hpp"

#include <cmath>

#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/transformer.hpp"

namespace troupe::lm {
namespace {

/// `x` with each head scaled to that length.
Tensor with_length(const Tensor& x, double length) {
  constexpr double eps = 1e-6;
  const auto width = static_cast<double>(x.size(-1));
  return rms_norm(x, full({x.size(-1)}, length / std::sqrt(width), x.options()), eps / width);
}

void draw_log_rates(const Tensor& rates) {
  nn::init::uniform(0.01, 16)(rates);
  rates.copy_(log(rates));
}

}  // namespace

DeltaNetLayer::DeltaNetLayer(const ModelConfig& config, Conventions conventions,
                             const BlockSpec& block)
    : DecoderLayer(config, conventions),
      spec_(static_cast<const SublayerSpec&>(block.attention)),
      net_(block.attention.delta_net.value_or(DeltaNet())),
      dropout_(block.dropout),
      taps_(add_parameter(net_.convolution + ".weight", {spec_.inputs[0].out, 1, net_.taps},
                          nn::init::normal(config.init_deviation))),
      log_rate_(add_parameter(net_.log_rate, {net_.value_heads}, draw_log_rates)),
      step_bias_(add_parameter(net_.step_bias, {net_.value_heads}, nn::init::constant(1))) {}

Tensor DeltaNetLayer::apply(const Tensor& x, const Layout& layout) {
  const Tensors projected = project_each(inputs_, norm_before_(x));
  const Tensor mixed =
      layout.cache != nullptr
          ? continue_texts(projected, *layout.cache)
          : gated_delta_rule(
                rule_inputs(causal_convolution(projected[0], taps_.squeeze(1), layout.lengths),
                            projected[2], projected[3]),
                layout.lengths);
  const Tensor gated = swiglu(projected[1], head_norm_(mixed).flatten(2));
  return x + dropout(norm_after_(output_(gated)), dropout_, is_training());
}

DeltaRuleInputs DeltaNetLayer::rule_inputs(const Tensor& filtered, const Tensor& strength,
                                           const Tensor& step) const {
  const int64_t keys = net_.key_heads * net_.key_width;
  const Tensors parts = split(filtered, {keys, keys, net_.value_heads * net_.value_width}, 2);
  const auto heads = [&](const Tensor& part, int64_t count) {
    return activate_(part).to(log_rate_.dtype()).view({part.size(0), part.size(1), count, -1});
  };
  return {.query = with_length(heads(parts[0], net_.key_heads), 1 / std::sqrt(net_.key_width)),
          .key = with_length(heads(parts[1], net_.key_heads), 1),
          .value = heads(parts[2], net_.value_heads),
          .log_decay = -exp(log_rate_) * softplus(step + step_bias_),
          .strength = sigmoid(strength)};
}

Tensor DeltaNetLayer::continue_texts(const Tensors& projected, GenerationCache& cache) const {
  Tensors mixed;
  for (int64_t first = 0; const Segment& segment : cache.group().segments) {
    const auto own = [&](int input) { return projected[input].narrow(1, first, segment.length); };
    auto& [recent, state] = cache.recurrent(*this, segment);
    const Tensor seen = recent.defined() ? cat({recent, own(0)}, 1) : own(0);
    const Tensor filtered = causal_convolution(seen, taps_.squeeze(1)).slice(1, -segment.length);
    recent = seen.slice(1, -net_.taps).clone();
    mixed.push_back(continue_delta_rule(rule_inputs(filtered, own(2), own(3)), state));
    first += segment.length;
  }
  return cat(mixed, 1);
}

}  // namespace troupe::lm
