// What a language model's layers cost on real samples. The layers are the embedding, each block's
// attention and MLP, and the head.

#include <algorithm>
#include <tuple>

#include "model/layer_specs.hpp"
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

using BlockKind = std::tuple<bool, int64_t, int64_t, int64_t>;

BlockKind kind_of_block(const BlockSpec& block, bool is_first) {
  return {is_first, products_of(block.attention), block.attention.window, mlp_products(block.mlp)};
}

}  // namespace

Workload& Workload::operator+=(const Workload& other) {
  tokens += other.tokens;
  labels += other.labels;
  if (__builtin_add_overflow(pairs, other.pairs, &pairs)) pairs = INT64_MAX;
  return *this;
}

ForwardCost::ForwardCost(const ModelConfig& config)
    : width_(config.width), head_products_(head_products(config)) {
  for (const BlockSpec& block : architecture_of(config).blocks) {
    block_products_ += static_cast<double>(products_of(block.attention) + mlp_products(block.mlp));
    if (block.attention.delta_net) {
      block_products_ += static_cast<double>(attention_overhead(block.attention, width_));
    } else {
      ++attending_blocks_;
    }
  }
}

double ForwardCost::operator()(const Workload& work) const {
  const auto overhead = static_cast<double>(attention_overhead({}, width_, attended_length(work)));
  return (block_products_ + overhead * static_cast<double>(attending_blocks_)) *
             static_cast<double>(work.tokens) +
         static_cast<double>(head_products_) * static_cast<double>(work.labels);
}

std::vector<Cost> training_costs(const ModelConfig& config, const Workload& work,
                                 int64_t microbatches, const Weights& stored) {
  Model model = make_model(config);
  std::vector<double> overheads;
  const int64_t rows = std::max<int64_t>(work.tokens / microbatches, 1);
  for (const BlockSpec& block : architecture_of(config).blocks) {
    model.layers[2 + 2 * overheads.size()].cost =
        static_cast<double>(mlp_products(block.mlp) + experts_overhead(block.mlp, rows));
    const int64_t overhead =
        attention_overhead(block.attention, config.width, attended_length(work));
    model.layers[1 + 2 * overheads.size()].cost =
        static_cast<double>(products_of(block.attention) + overhead);
    overheads.push_back(static_cast<double>(overhead));
  }
  model.layers.back().cost = static_cast<double>(head_products(config)) *
                             static_cast<double>(work.labels) /
                             static_cast<double>(std::max<int64_t>(work.tokens, 1));
  std::vector<Cost> costs = estimated_costs(model, rows, stored);
  // Attention's backward pass takes twice its forward pass, also where the weights are frozen.
  for (size_t block = 0; block < overheads.size(); ++block) {
    Cost& cost = costs[1 + 2 * block];
    cost.input_gradient += overheads[block] * (1 - cost.weight_gradient / cost.forward);
  }
  for (int next = 1; next < std::ssize(costs); ++next) {
    costs[next - 1].deliveries = {{.to = next, .bytes = rows * config.width * size_of(DType::f32)}};
  }
  return costs;
}

std::vector<Cost> timed_training_costs(const ModelConfig& config, const Batch& microbatch,
                                       int threads, const Weights& stored) {
  // One block stands for all of its kind. The first stands alone, since its input may need no
  // gradient.
  Architecture sampled = architecture_of(config);
  sampled.router_loss = 0;
  std::map<BlockKind, size_t> samples;
  std::vector<size_t> sample_of;
  Weights sampled_weights = stored;
  for (const BlockSpec& block : std::exchange(sampled.blocks, {})) {
    const auto [sample, is_new] =
        samples.try_emplace(kind_of_block(block, sample_of.empty()), sampled.blocks.size());
    if (is_new) {
      const std::string from = sampled.block_path(sample_of.size()) + ".";
      const std::string to = sampled.block_path(sample->second) + ".";
      for (const auto& [name, weight] : stored) {
        if (name.starts_with(from)) sampled_weights[to + name.substr(from.size())] = weight;
      }
      sampled.blocks.push_back(block);
    }
    sample_of.push_back(sample->second);
  }

  const std::vector<Cost> timed =
      measured_costs(model_of(config, sampled), microbatch, threads, sampled_weights);
  std::vector<Cost> costs{timed.front()};
  for (const size_t sample : sample_of) {
    costs.insert(costs.end(), {timed[1 + 2 * sample], timed[2 + 2 * sample]});
  }
  costs.push_back(timed.back());
  for (int next = 1; Cost & cost : costs) {
    for (Cost::Delivery& delivery : cost.deliveries) delivery.to = next;
    ++next;
  }
  return costs;
}

}  // namespace troupe::lm
