#include "inputs/memory_check.hpp"

#include "troupe/tensor/storage.hpp"

namespace troupe::cli {
namespace {

/// `costs`, with an estimate of the activations that each layer keeps for a microbatch of `tokens`
/// tokens. The layers are the embedding, each block's attention and MLP, and the head.
std::vector<Cost> with_activations(std::vector<Cost> costs, const lm::ModelConfig& config,
                                   int64_t tokens) {
  const int64_t attention = 6 * config.width;
  const int64_t mlp =
      2 * config.width + (config.family == lm::Family::gpt2 ? 2 : 4) * config.inner_width;
  const int64_t logits =
      2 * config.vocabulary * std::min(tokens, lm::logit_chunk_rows(config.vocabulary));
  const int64_t head = 2 * config.width + logits / std::max<int64_t>(tokens, 1);
  for (size_t layer = 1; layer < costs.size(); ++layer) {
    const int64_t block = layer % 2 == 1 ? attention : mlp;
    const auto floats = static_cast<double>(layer + 1 == costs.size() ? head : block);
    costs[layer].activation_bytes = static_cast<int64_t>(
        std::min(floats * static_cast<double>(tokens) * sizeof(float), 0x1p48));
  }
  return costs;
}

std::string remedy_for(const TrainFlags& flags, const Recipe& recipe, bool state_fits) {
  if (state_fits) {
    return fmt::format(
        "most of it is activations: use {}more --microbatches, or a smaller --batch or --seq",
        flags.recompute == "always" ? "" : "--recompute always, ");
  }
  return fmt::format("the weights and their optimizer alone do not fit: use {}more --nodes{}",
                     recipe.cluster.replicas > 1 ? "fewer --replicas, or " : "",
                     recipe.model.weights.empty() || recipe.model.config.lora.rank > 0
                         ? ""
                         : ", or --lora-rank 8");
}

}  // namespace

std::vector<std::string> memory_warnings(const TrainFlags& flags, const Recipe& recipe,
                                         Cluster& cluster) {
  const std::vector<Capacity> stages = survey(cluster, flags.devices);
  const bool share_memory = recipe.cluster.nodes.empty() && !flags.devices.is_cuda();
  PlanOptions options = recipe.plan_options();
  const Plan plan = share_memory ? recipe.plan : make_plan(recipe.pipe.costs, stages, options);
  options.schedule = plan.schedule;
  options.balance = plan.balance;

  const auto peaks = [&](int64_t tokens) {
    const auto costs = with_activations(recipe.pipe.costs, recipe.model.config, tokens);
    std::vector<int64_t> bytes(share_memory ? 1 : stages.size());
    const Timeline timeline = make_plan(costs, stages, options).timeline;
    for (size_t i = 0; const Timeline::Stage& stage : timeline.stages) {
      bytes[share_memory ? 0 : i++] +=
          stage.peak_bytes * (share_memory ? recipe.cluster.replicas : 1);
    }
    return bytes;
  };
  const std::vector<int64_t> state = peaks(0);
  const std::vector<int64_t> needed = peaks(std::max(
      recipe.usual_work().tokens / recipe.microbatches, recipe.training_samples.longest()));

  std::vector<std::string> warnings;
  for (size_t i = 0; i < needed.size(); ++i) {
    const int64_t free = share_memory ? available_memory() : stages[i].bytes;
    if (free <= 0 || needed[i] <= free) continue;
    warnings.push_back(
        fmt::format("warning: {} about {} MiB, and {} has {} MiB free; {}",
                    share_memory ? "the stages need" : fmt::format("stage {} needs", i),
                    needed[i] >> 20, share_memory ? "this machine" : cluster.workers().at(i).name,
                    free >> 20, remedy_for(flags, recipe, state[i] <= free)));
  }
  return warnings;
}

}  // namespace troupe::cli
