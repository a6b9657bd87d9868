// What each layer of a model costs.

#include <chrono>
#include <cmath>

#include "model/held_weights.hpp"
#include "model/wiring.hpp"
#include "troupe/actors/boundary.hpp"
#include "troupe/pipeline/plan.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/optim.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe {
namespace {

/// Returns the seconds that `work` took.
double timed(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  current_stream()->synchronize();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

class ThreadBudgetScope {
 public:
  explicit ThreadBudgetScope(int threads) { set_thread_budget(threads); }
  ThreadBudgetScope(const ThreadBudgetScope&) = delete;
  ThreadBudgetScope& operator=(const ThreadBudgetScope&) = delete;
  ~ThreadBudgetScope() { set_thread_budget(outer_); }

 private:
  int outer_ = thread_budget();
};

/// What a layer takes in or gives out.
struct Flow {
  Batch batch;
  std::map<std::string, Tensor> skips;
};

/// Runs `layer` once, forward and backward. Returns the times and sizes, and what the layer gave.
std::pair<Cost, Flow> try_layer(const BuiltLayer& layer, Flow flow) {
  const Skips& declared = layer.spec().skips;
  SkipTracker tracker;
  for (const std::string& name : declared.pops) {
    tracker.put(name, Recv({flow.skips.extract(name).mapped()}).take_values()[0]);
  }
  const Batch input = flow.batch.repack(Recv(flow.batch.unpack()).take_values());

  Cost cost;
  const int64_t bytes_before = memory_stats().in_use;
  Batch output;
  cost.forward = timed([&] { output = layer.forward(input, tracker, {}); });
  cost.activation_bytes = std::max<int64_t>(memory_stats().in_use - bytes_before, 0);

  Tensors results = output.unpack();
  const size_t own = results.size();
  for (const std::string& name : declared.stashes) results.push_back(tracker.take(name));
  Send send(results);
  results = send.take_values();
  Tensors gradients;
  for (const Tensor& result : results) {
    gradients.push_back(result.defined() && result.requires_grad() ? ones_like(result) : Tensor());
  }
  autograd::DeferredGradients weights;
  cost.input_gradient = timed([&] { send.backward(gradients, {.sink = weights.sink()}); });
  cost.weight_gradient = timed([&] { weights.accumulate(); });

  flow.batch = output.repack(std::span(results).first(own));
  for (size_t i = own; const std::string& name : declared.stashes) flow.skips[name] = results[i++];
  return {cost, std::move(flow)};
}

pipeline::Inventory held_inventory(const Model& model, const Weights& stored) {
  pipeline::Inventory inventory = pipeline::take_inventory(model);
  pipeline::narrow_frozen(inventory, stored);
  return inventory;
}

/// `update` is the time that the optimizer takes for one element.
std::vector<Cost> costs_by_size(const pipeline::Inventory& inventory, size_t layers,
                                double update) {
  std::vector costs(layers, Cost{0, 0, 0});
  for (const pipeline::TensorInfo& info : inventory) {
    const int64_t elements = info.shape.product();
    const auto work = static_cast<double>(info.is_parameter ? elements : 0);
    const double trained = info.trained ? work : 0;
    costs[info.owner.layer].update += update * trained;
    for (const auto& use : info.uses) {
      Cost& cost = costs[use.layer];
      cost.forward += work;
      cost.input_gradient += work;
      cost.weight_gradient += trained;
      // A trained weight has a gradient and, under AdamW, two moments.
      cost.state_bytes += info.held_bytes() * (info.trained ? 4 : 1);
      if (use.layer != info.owner.layer && update * trained > cost.tied_update) {
        cost.tied_to = info.owner.layer;
        cost.tied_update = update * trained;
        cost.tied_bytes = info.held_bytes();
      }
    }
  }
  return costs;
}

/// The time that a message costs its sender and its receiver each, between processes of one
/// machine: the cheapest case.
Cost::Delivery delivery_of(const Tensors& tensors, int to) {
  constexpr double per_message = 30e-6;
  constexpr double bytes_per_second = 4e9;
  int64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.defined() ? tensor.bytes() : 0;
  return {to, per_message + static_cast<double>(bytes) / bytes_per_second, bytes};
}

/// The fastest trial counts, since the first warms up and any may be disturbed.
constexpr int timing_trials = 3;

/// Seconds per element for the norm and AdamW, timed on up to 4M of the model's elements.
double time_update(const pipeline::Inventory& inventory) {
  constexpr int64_t width = 1024;
  int64_t elements = width;
  for (const pipeline::TensorInfo& info : inventory)
    elements += info.trained ? info.shape.product() : 0;
  const Tensor weight = ones({std::min<int64_t>(elements / width, 4096), width});
  weight.set_grad(ones_like(weight));
  optim::Optimizer optimizer({weight}, optim::AdamW{});
  double best = INFINITY;
  for (int trial = 0; trial < timing_trials; ++trial) {
    best = std::min(best, timed([&] {
                      optim::sum_of_squares(weight.grad());
                      optimizer.step();
                    }));
  }
  return best / static_cast<double>(weight.numel());
}

}  // namespace

std::vector<Cost> parameter_costs(const Model& model, int64_t rows, const Weights& stored) {
  // The norm and AdamW move 32 bytes per element, in the time of about this many multiplications.
  constexpr double update = 128;
  return costs_by_size(held_inventory(model, stored), model.layers.size(),
                       rows > 0 ? update / static_cast<double>(rows) : 0);
}

std::vector<Cost> estimated_costs(const Model& model, int64_t rows, const Weights& stored) {
  std::vector<Cost> costs = parameter_costs(model, rows, stored);
  for (size_t i = 0; i < costs.size(); ++i) {
    if (const std::optional<double> hint = model.layers[i].cost) {
      Cost& cost = costs[i];
      const double trained_share = cost.forward > 0 ? cost.weight_gradient / cost.forward : 1;
      cost.forward = cost.input_gradient = *hint;
      cost.weight_gradient = *hint * trained_share;
    }
    costs[i].operations = 2 * costs[i].forward * static_cast<double>(rows);
  }
  return costs;
}

std::vector<Cost> measured_costs(const Model& model, const Batch& microbatch, int threads,
                                 const Weights& stored) {
  const auto wires = pipeline::Wiring(model).wires(false);
  const ThreadBudgetScope budget(threads);
  const pipeline::Inventory inventory = held_inventory(model, stored);
  std::vector<Cost> costs = costs_by_size(inventory, model.layers.size(), time_update(inventory));
  const GradMode recording(true);
  Flow flow{microbatch};
  for (int index = 0; index < std::ssize(costs); ++index) {
    Cost& cost = costs[index];
    const BuiltLayer layer = pipeline::build_for_timing(model, index, inventory);
    auto [best, output] = try_layer(layer, flow);
    for (int trial = 1; trial < timing_trials; ++trial) {
      const Cost again = try_layer(layer, flow).first;
      best.forward = std::min(best.forward, again.forward);
      best.input_gradient = std::min(best.input_gradient, again.input_gradient);
      best.weight_gradient = std::min(best.weight_gradient, again.weight_gradient);
    }
    cost.forward = best.forward;
    cost.input_gradient = best.input_gradient;
    cost.weight_gradient = best.weight_gradient;
    cost.activation_bytes = best.activation_bytes;
    flow = std::move(output);
    for (const auto& [id, wire] : wires) {
      if (wire.from != index || wire.to == pipeline::Wiring::driver) continue;
      cost.deliveries.push_back(delivery_of(
          wire.skip.empty() ? flow.batch.unpack() : Tensors{flow.skips.at(wire.skip)}, wire.to));
    }
  }
  return costs;
}

}  // namespace troupe
