#include "planning/pipe_spec.hpp"

#include <algorithm>
#include <set>

namespace troupe::pipeline {
namespace {

/// A pattern that fits nothing is nearly always a typing mistake.
void expect_match(const Inventory& inventory, const std::string& pattern) {
  if (std::ranges::none_of(inventory, [&](const TensorInfo& info) {
        return info.is_parameter && matches(pattern, info.owner.name);
      })) {
    throw InputError("no parameter's name matches '{}'", pattern);
  }
}

/// A tensor that is not given beside a name that is not used is nearly always one misnamed.
void refuse_misnamed(const Inventory& inventory, const Weights& weights) {
  const auto missing = std::ranges::find(inventory, false, &TensorInfo::given);
  if (missing == inventory.end()) return;
  std::set<std::string> known;
  for (const TensorInfo& info : inventory) {
    if (!info.given) continue;
    for (const TensorInfo::Use& use : info.uses) known.insert(use.name);
  }
  for (const auto& [name, tensor] : weights) {
    if (known.contains(name)) continue;
    throw InputError(
        "the weights have '{}', which the model does not load, and lack its '{}'; rename or remove "
        "the first",
        name, missing->owner.name);
  }
}

void check_quantized(const Inventory& inventory) {
  for (const TensorInfo& info : inventory) {
    if (!info.asks_for_blocks() || !info.trained) continue;
    throw InputError("'{}' is to be quantized, so it cannot be trained; freeze it, or use LoRA",
                     info.owner.name);
  }
}

Job describe(const ModelSpec& spec, const Model& model, const PipeOptions& options) {
  Job job{.model = spec,
          .inventory = inventory_under(model, options),
          .loss = options.loss,
          .groups = options.groups,
          .seed = options.seed,
          .recompute = options.recompute,
          .graphs = options.graphs,
          .precision = options.precision};
  for (const ParameterGroup& group : job.groups) expect_match(job.inventory, group.pattern);
  job.groups.push_back({"*", options.optimizer});
  for (const ParameterGroup& group : job.groups) group.optimizer.make();
  find_loss(job.loss);
  return job;
}

void expect_room(const Plan& plan, const std::vector<Capacity>& stages) {
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const int64_t needed = plan.timeline.stages[stage].peak_bytes;
    if (needed <= stages[stage].bytes) continue;
    throw TooFewNodes(
        "the nodes that are left cannot hold the model: stage {} of {} needs {} MiB, and its node "
        "has {} MiB free",
        stage, stages.size(), needed >> 20, stages[stage].bytes >> 20);
  }
}

}  // namespace

Inventory inventory_under(const Model& model, const PipeOptions& options) {
  Inventory inventory = take_inventory(model);
  for (const std::string& pattern : options.frozen) expect_match(inventory, pattern);
  for (TensorInfo& info : inventory) {
    const std::string& name = info.owner.name;
    info.trained &= std::ranges::none_of(
        options.frozen, [&](const std::string& pattern) { return matches(pattern, name); });
    info.given = options.weights.contains(name);
    if (info.given) find_weight(options.weights, name, info.shape);
  }
  refuse_misnamed(inventory, options.weights);
  check_quantized(inventory);
  narrow_frozen(inventory, options.weights);
  return inventory;
}

int64_t driver_backup_limit(const Inventory& inventory) {
  int64_t state = 0;
  for (const TensorInfo& info : inventory) state += info.state_bytes();
  return std::max<int64_t>(state / 2, 64 << 20);
}

PipeSpec::PipeSpec(const ModelSpec& spec, const Model& model, const PipeOptions& options,
                   int threads)
    : wiring(model),
      job(describe(spec, model, options)),
      costs(options.costs.empty() ? estimated_costs(model, 0, options.weights) : options.costs),
      wishes{options.microbatches, options.schedule, options.balance, options.recompute},
      devices(options.devices),
      clip(options.clip) {
  job.threads = threads;
  for (int i = 0; const TensorInfo& info : job.inventory) positions[info.owner.name] = i++;
  if (!(clip >= 0)) throw InputError("the clip is {}; use 0 for none", clip);
  if (costs.size() != model.layers.size()) {
    throw InputError("{} costs do not fit {} layers", costs.size(), model.layers.size());
  }
}

Plan PipeSpec::plan(const std::vector<Capacity>& stages, int replicas,
                    bool is_whole_cluster) const {
  PlanOptions own = wishes;
  own.microbatches = (wishes.microbatches + replicas - 1) / replicas;
  if (is_whole_cluster) return make_plan(costs, stages, own);
  own.balance.clear();
  Plan chosen;
  try {
    chosen = make_plan(costs, stages, own);
  } catch (const Error&) {
    own.schedule = nullptr;
    chosen = make_plan(costs, stages, own);
  }
  expect_room(chosen, stages);
  return chosen;
}

std::vector<Batch> PipeSpec::split(const Batch& batch) const {
  check({}, batch);
  std::vector<Batch> microbatches = scatter(batch, wishes.microbatches);
  for (Batch& microbatch : microbatches) microbatch = detached(microbatch, true);
  return microbatches;
}

Batch detached(const Batch& batch, bool differentiable) {
  Tensors tensors = batch.unpack();
  for (Tensor& x : tensors) x = x.detach().requires_grad_(differentiable && x.requires_grad());
  return batch.repack(tensors);
}

}  // namespace troupe::pipeline
