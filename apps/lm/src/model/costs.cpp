// What a language model's layers cost on real samples. The layers are the embedding, each block's
// attention and MLP, and the head.

#include <algorithm>

#include "model/products.hpp"
#include "settings/family.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/pipeline/plan.hpp"

namespace troupe::lm {
namespace {

/// The length of the sample that an average token lies in.
int64_t attended_length(const Workload& work) {
  return work.pairs / std::max<int64_t>(work.tokens, 1);
}

}  // namespace

Workload& Workload::operator+=(const Workload& other) {
  tokens += other.tokens;
  labels += other.labels;
  if (__builtin_add_overflow(pairs, other.pairs, &pairs)) pairs = INT64_MAX;
  return *this;
}

ForwardCost::ForwardCost(const ModelConfig& config)
    : width_(config.width), blocks_(config.layers), head_products_(head_products(config)) {
  for (const BlockSpec& block : architecture_of(config).blocks) {
    block_products_ += static_cast<double>(products_of(block.attention) + products_of(block.mlp));
  }
}

double ForwardCost::operator()(const Workload& work) const {
  const auto overhead = static_cast<double>(attention_overhead(width_, attended_length(work)));
  return (block_products_ + overhead * static_cast<double>(blocks_)) *
             static_cast<double>(work.tokens) +
         static_cast<double>(head_products_) * static_cast<double>(work.labels);
}

std::vector<Cost> training_costs(const ModelConfig& config, const Workload& work,
                                 int64_t microbatches, const Weights& stored) {
  Model model = make_model(config);
  const auto overhead =
      static_cast<double>(attention_overhead(config.width, attended_length(work)));
  for (int64_t block = 0; block < config.layers; ++block) {
    *model.layers[1 + 2 * block].cost +=
        overhead - static_cast<double>(attention_overhead(config.width));
  }
  model.layers.back().cost = static_cast<double>(head_products(config)) *
                             static_cast<double>(work.labels) /
                             static_cast<double>(std::max<int64_t>(work.tokens, 1));
  std::vector<Cost> costs =
      estimated_costs(model, std::max<int64_t>(work.tokens / microbatches, 1), stored);
  // Attention's backward pass takes twice its forward pass, also where the weights are frozen.
  for (int64_t block = 0; block < config.layers; ++block) {
    Cost& cost = costs[1 + 2 * block];
    cost.input_gradient += overhead * (1 - cost.weight_gradient / cost.forward);
  }
  return costs;
}

}  // namespace troupe::lm
