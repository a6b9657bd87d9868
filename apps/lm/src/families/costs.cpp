// What a language model's layers cost on real samples. The layers are the embedding, each block's
// attention and MLP, and the head.

#include <algorithm>

#include "layers/decoder.hpp"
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

double forward_cost(const ModelConfig& config, const Workload& work) {
  const auto block = static_cast<double>(attention_products(config) + mlp_products(config) +
                                         attention_overhead(config, attended_length(work)));
  return block * static_cast<double>(config.layers) * static_cast<double>(work.tokens) +
         static_cast<double>(head_products(config)) * static_cast<double>(work.labels);
}

std::vector<Cost> training_costs(const ModelConfig& config, const Workload& work,
                                 int64_t microbatches, const Weights& stored) {
  Model model = make_model(config);
  const auto overhead = static_cast<double>(attention_overhead(config, attended_length(work)));
  for (int64_t block = 0; block < config.layers; ++block) {
    model.layers[1 + 2 * block].cost = static_cast<double>(attention_products(config)) + overhead;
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
