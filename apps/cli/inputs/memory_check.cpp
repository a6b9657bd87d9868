#include "inputs/memory_check.hpp"

#include <numeric>

#include "inputs/memory_estimate.hpp"
#include "troupe/tensor/storage.hpp"

namespace troupe::cli {
namespace {

/// What a run asks of one machine or GPU.
struct Demand {
  int64_t needed = 0;
  int64_t free = 0;  // 0 if it is not known.

  int64_t excess() const { return free > 0 ? std::max<int64_t>(needed - free, 0) : 0; }
};

std::vector<Demand> demands_of(const MemoryEstimate& estimate, const Recipe& recipe,
                               const std::vector<Capacity>& stages) {
  if (shares_this_machine(recipe)) {
    const int64_t replica = std::reduce(estimate.stages.begin(), estimate.stages.end());
    return {{replica * recipe.cluster.replicas, available_memory()}};
  }
  std::vector<Demand> demands(stages.size());
  for (size_t i = 0; i < stages.size(); ++i) demands[i] = {estimate.stages[i], stages[i].bytes};
  return demands;
}

Plan plan_with(Recompute recompute, const Recipe& recipe, const std::vector<Capacity>& stages) {
  if (shares_this_machine(recipe) && recompute == recipe.pipe.recompute) return recipe.plan;
  PlanOptions options = recipe.plan_options();
  options.recompute = recompute;
  return make_plan(recipe.pipe.costs, stages, options);
}

std::string remedy_for(const Recipe& recipe, bool state_fits) {
  if (state_fits) {
    return fmt::format(
        "most of it is activations: use {}more --microbatches, or a smaller --batch or --seq",
        recipe.pipe.recompute == Recompute::always ? "" : "--recompute always, ");
  }
  const lm::ModelConfig& config = recipe.model.config;
  std::string_view smaller;
  if (config.lora.rank == 0) {
    smaller = recipe.model.weights.empty() ? "" : ", or --lora-rank 8";
  } else if (config.quantization != lm::Quantization::int4) {
    smaller = ", or --quantize int4";
  }
  return fmt::format("the weights and their optimizer alone do not fit: use {}more --nodes{}",
                     recipe.cluster.replicas > 1 ? "fewer --replicas, or " : "", smaller);
}

}  // namespace

bool shares_this_machine(const Recipe& recipe) {
  return recipe.cluster.nodes.empty() && !recipe.pipe.devices.is_cuda();
}

Recompute choose_recompute(const TrainFlags& flags, const Recipe& recipe,
                           const std::vector<Capacity>& stages) {
  if (flags.recompute != "auto") return recipe.pipe.recompute;
  const MemoryEstimator estimator(recipe);
  Recompute best = Recompute::never;
  int64_t to_beat = INT64_MAX;
  for (const Recompute mode : {Recompute::never, Recompute::except_last, Recompute::always}) {
    const MemoryEstimate estimate = estimator.estimate(plan_with(mode, recipe, stages), mode);
    int64_t excess = 0;
    for (const Demand& demand : demands_of(estimate, recipe, stages)) excess += demand.excess();
    if (excess == 0) return mode;
    if (excess >= to_beat) continue;
    // A mode that does not fit either must come clearly closer, to be worth its time.
    to_beat = excess - excess / 10;
    best = mode;
  }
  return best;
}

bool has_room_for_backups(const Recipe& recipe) {
  const MemoryEstimate estimate =
      MemoryEstimator(recipe).estimate(recipe.plan, recipe.pipe.recompute);
  Demand demand = demands_of(estimate, recipe, {}).front();
  demand.needed += 2 * backup_bytes_of(recipe);  // With a margin, since the run can do without.
  return demand.excess() == 0;
}

std::vector<std::string> memory_warnings(const Recipe& recipe, const Cluster& cluster,
                                         const std::vector<Capacity>& stages) {
  const Recompute recompute = recipe.pipe.recompute;
  const Plan plan = plan_with(recompute, recipe, stages);
  const MemoryEstimator estimator(recipe);
  const std::vector demands = demands_of(estimator.estimate(plan, recompute), recipe, stages);

  const bool is_shared = shares_this_machine(recipe);
  std::vector<std::string> warnings;
  for (size_t i = 0; i < demands.size(); ++i) {
    if (demands[i].excess() == 0) continue;
    const Demand state = demands_of(estimator.without_activations(plan), recipe, stages)[i];
    warnings.push_back(fmt::format("warning: {} about {} MiB, and {} has {} MiB free; {}",
                                   is_shared ? "the stages need" : fmt::format("stage {} needs", i),
                                   demands[i].needed >> 20,
                                   is_shared ? "this machine" : cluster.workers().at(i).name,
                                   demands[i].free >> 20, remedy_for(recipe, state.excess() == 0)));
  }
  return warnings;
}

}  // namespace troupe::cli
