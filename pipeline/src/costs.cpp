// What each layer of a model costs.

#include <chrono>

#include "built_layer.hpp"
#include "inventory.hpp"
#include "troupe/actors/boundary.hpp"
#include "troupe/pipeline/plan.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/stream.hpp"
#include "wiring.hpp"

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

}  // namespace

std::vector<Cost> parameter_costs(const Model& model) {
  std::vector costs(model.layers.size(), Cost{0, 0, 0});
  for (const pipeline::TensorInfo& info : pipeline::take_inventory(model)) {
    const int64_t elements = info.shape.product();
    const auto work = static_cast<double>(info.is_parameter ? elements : 0);
    for (const auto& use : info.uses) {
      Cost& cost = costs[use.layer];
      cost.forward += work;
      cost.input_gradient += work;
      cost.weight_gradient += info.trained ? work : 0;
      // A trained weight has a gradient and, under AdamW, two moments.
      cost.state_bytes += elements * size_of(info.dtype) * (info.trained ? 4 : 1);
    }
  }
  return costs;
}

std::vector<Cost> estimated_costs(const Model& model) {
  std::vector<Cost> costs = parameter_costs(model);
  for (size_t i = 0; i < costs.size(); ++i) {
    if (const std::optional<double> hint = model.layers[i].cost) {
      costs[i] = {*hint, *hint, *hint, costs[i].state_bytes};
    }
  }
  return costs;
}

std::vector<Cost> measured_costs(const Model& model, const Batch& microbatch, int threads) {
  constexpr int trials = 3;  // The best counts, since the first warms up and any may be disturbed.
  const pipeline::Wiring checked(model);
  std::vector<Cost> costs = parameter_costs(model);
  const ThreadBudgetScope budget(threads);
  const GradMode recording(true);
  Flow flow{microbatch};
  for (int index = 0; Cost & cost : costs) {
    const BuiltLayer layer(model, index++, 0);
    auto [best, output] = try_layer(layer, flow);
    for (int trial = 1; trial < trials; ++trial) {
      const Cost again = try_layer(layer, flow).first;
      best.forward = std::min(best.forward, again.forward);
      best.input_gradient = std::min(best.input_gradient, again.input_gradient);
      best.weight_gradient = std::min(best.weight_gradient, again.weight_gradient);
    }
    best.state_bytes = cost.state_bytes;
    cost = best;
    flow = std::move(output);
  }
  return costs;
}

}  // namespace troupe
