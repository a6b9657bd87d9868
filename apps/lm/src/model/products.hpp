#pragma once

// What the layers cost, in multiplications per token.

#include <algorithm>

#include "troupe/lm/architecture.hpp"
#include "troupe/lm/config.hpp"

namespace troupe::lm {

inline int64_t products_of(const SublayerSpec& layer) {
  int64_t products = layer.output.in * layer.output.out;
  for (const LinearSpec& input : layer.inputs) products += input.in * input.out;
  return products;
}

inline int64_t mlp_products(const MlpSpec& mlp) {
  if (!mlp.routing) return products_of(mlp);
  return mlp.routing->chosen * products_of(mlp) + mlp.routing->router.in * mlp.routing->router.out;
}

/// Reading a weight takes as long as about 16 multiplications with it. That is little for a dense
/// layer, but an expert gets only a few of a microbatch's `rows`.
inline int64_t experts_overhead(const MlpSpec& mlp, int64_t rows) {
  if (!mlp.routing) return 0;
  return 16 *
         (products_of(mlp) * std::min(mlp.routing->router.out, rows * mlp.routing->chosen) / rows);
}

inline int64_t head_products(const ModelConfig& config) {
  return config.vocabulary * (config.width + 16);
}

/// An attention layer's cost beside its projections, as the number of multiplications that would
/// take a CPU as long. A model does not know its batches, so its default costs assume a typical
/// sequence length.
inline int64_t attention_overhead(const AttentionSpec& layer, int64_t width,
                                  int64_t sequence_length = 128) {
  if (const auto& net = layer.delta_net) {
    return 464 * width + 4 * net->value_heads * net->key_width * net->value_width;
  }
  return (464 + 4 * sequence_length / 3) * width;
}

}  // namespace troupe::lm
