#pragma once

// What the layers cost, in multiplications per token.

#include "layers/architecture.hpp"
#include "troupe/lm/config.hpp"

namespace troupe::lm {

inline int64_t products_of(const SublayerSpec& layer) {
  int64_t products = layer.output.in * layer.output.out;
  for (const LinearSpec& input : layer.inputs) products += input.in * input.out;
  return products;
}

inline int64_t head_products(const ModelConfig& config) {
  return config.vocabulary * (config.width + 16);
}

/// An attention layer's cost beside its projections, as the number of multiplications that would
/// take a CPU as long. A model does not know its batches, so its default costs assume a typical
/// sequence length.
inline int64_t attention_overhead(int64_t width, int64_t sequence_length = 128) {
  return (464 + 4 * sequence_length / 3) * width;
}

}  // namespace troupe::lm
