// Building a pipe, and moving its weights in and out.

#include <algorithm>

#include "pipe_impl.hpp"

namespace troupe {
namespace {

using namespace pipeline;  // NOLINT(google-build-using-namespace)

/// A pattern that fits nothing is nearly always a typing mistake.
void expect_match(const Inventory& inventory, const std::string& pattern) {
  if (std::ranges::none_of(inventory, [&](const TensorInfo& info) {
        return info.is_parameter && matches(pattern, info.owner.name);
      })) {
    throw InputError("no parameter's name matches '{}'", pattern);
  }
}

Job describe(const ModelSpec& spec, const Model& model, const PipeOptions& options) {
  Job job{.model = spec,
          .inventory = take_inventory(model),
          .loss = options.loss,
          .groups = options.groups,
          .seed = options.seed,
          .recompute = options.recompute,
          .graphs = options.graphs,
          .precision = options.precision};
  for (const std::string& pattern : options.frozen) expect_match(job.inventory, pattern);
  for (const ParameterGroup& group : job.groups) expect_match(job.inventory, group.pattern);
  job.groups.push_back({"*", options.optimizer});
  for (const ParameterGroup& group : job.groups) group.optimizer.make();
  find_loss(job.loss);

  for (TensorInfo& info : job.inventory) {
    const std::string& name = info.owner.name;
    info.trained &= std::ranges::none_of(
        options.frozen, [&](const std::string& pattern) { return matches(pattern, name); });
    info.given = options.weights.contains(name);
    if (info.given) find_weight(options.weights, name, info.shape);
  }
  return job;
}

Plan plan_for(const Model& model, const PipeOptions& options, const std::vector<Capacity>& stages) {
  if (!options.costs.empty() && options.costs.size() != model.layers.size()) {
    throw InputError("{} costs do not fit {} layers", options.costs.size(), model.layers.size());
  }
  const std::vector<Cost> costs = options.costs.empty() ? estimated_costs(model) : options.costs;
  const PlanOptions wishes{options.microbatches, options.schedule, options.balance,
                           options.recompute};
  return make_plan(costs, stages, wishes);
}

}  // namespace

Pipe::Impl::Impl(Cluster& cluster, const ModelSpec& spec, const Model& model,
                 const PipeOptions& options)
    : microbatches_(options.microbatches),
      clip_(options.clip),
      wiring_(model),
      coordinator_(cluster),
      steps_(options.steps_taken) {
  if (steps_ < 0) throw InputError("a pipe cannot have taken {} steps", steps_);
  if (!(clip_ >= 0)) throw InputError("the clip is {}; use 0 for none", clip_);
  Job job = describe(spec, model, options);
  plan_ = plan_for(model, options, coordinator_.survey(options.devices));
  job.placement = plan_.placement;
  job.balance = plan_.balance;
  coordinator_.start(std::move(job));
  load(options.weights, false);
}

Weights Pipe::Impl::weights() {
  Weights weights;
  for (int index = 0; const TensorInfo& info : coordinator_.job().inventory) {
    const int stage = coordinator_.job().stage_of(info.owner.layer);
    const auto read = [weak = weak_from_this(), stage, index] {
      const auto pipe = weak.lock();
      if (!pipe) throw Error("the pipe that held these weights is gone");
      return pipe->recovering(false, [&] {
        pipe->coordinator_.tell(pipe->coordinator_.job().stage_address(stage), Fetch{index});
        return pipe->coordinator_.await<Fetched>(1).front().value;
      });
    };
    weights[info.owner.name] = {info.shape, info.dtype, read};
    ++index;
  }
  return weights;
}

void Pipe::Impl::load(const Weights& weights, bool all) {
  constexpr int64_t most_in_flight = 16 << 20;
  const Job& job = coordinator_.job();
  for (const TensorInfo& info : job.inventory) {
    if (all) find_weight(weights, info.owner.name, info.shape);
  }
  int64_t in_flight = 0;
  for (int index = 0; index < std::ssize(job.inventory); ++index) {
    const TensorInfo& info = job.inventory[index];
    if (!weights.contains(info.owner.name)) continue;
    const Tensor value = weights.at(info.owner.name).read().detach().to(Device{});
    for (const int stage : job.stages_of(info)) {
      coordinator_.tell(job.stage_address(stage), Assign{index, value});
    }
    in_flight += value.bytes();
    if (in_flight > most_in_flight) {
      sync();
      in_flight = 0;
    }
  }
  if (in_flight > 0) sync();
}

std::vector<Done> Pipe::Impl::sync() {
  return recovering(false, [this] { return coordinator_.sync(); });
}

}  // namespace troupe
