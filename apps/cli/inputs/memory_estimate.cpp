#include "inputs/memory_estimate.hpp"

#include <algorithm>
#include <fstream>

#include <unistd.h>

#include "troupe/lm/footprints.hpp"

namespace troupe::cli {
namespace {

/// A node's code, links and kernels' buffers.
constexpr int64_t node_overhead = 44 << 20;
/// What the driver gains when it starts: its threads, and each link's tensors on their way.
constexpr int64_t driver_overhead = 32 << 20;
constexpr int64_t link_overhead = 8 << 20;

/// Of this process; 0 if that is not known.
int64_t resident_bytes() {
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * ::sysconf(_SC_PAGESIZE);
}

/// The driver holds what it has read so far, and one trained weight at a time while it saves.
int64_t driver_bytes(const Recipe& recipe) {
  int64_t largest = 0;
  if (const lm::ModelConfig& config = recipe.model.config; recipe.saves && config.lora.rank == 0) {
    for (const auto& [name, shape] : tensor_shapes(lm::make_model(config))) {
      largest = std::max(largest, shape.product() * size_of(DType::f32));
    }
  }
  return resident_bytes() + driver_overhead + recipe.cluster.stages * link_overhead + largest +
         backup_bytes_of(recipe);
}

Device device_of(const Recipe& recipe) {
  return recipe.pipe.devices.is_cuda() ? Device{Device::Kind::cuda} : Device{};
}

int64_t total_tokens(const std::vector<lm::Workload>& microbatches) {
  lm::Workload sum;
  for (const lm::Workload& work : microbatches) sum += work;
  return sum.tokens;
}

int64_t most_tokens(const std::vector<lm::Workload>& microbatches) {
  return std::ranges::max(microbatches, {}, &lm::Workload::tokens).tokens;
}

}  // namespace

int64_t backup_bytes_of(const Recipe& recipe) {
  const ClusterOptions& cluster = recipe.cluster;
  if (cluster.nodes.empty() ? cluster.replicas > 1 : cluster.nodes.size() > 1) return 0;
  return driver_backup_bytes(lm::make_model(recipe.model.config), recipe.pipe);
}

MemoryEstimator::MemoryEstimator(const Recipe& recipe)
    : recipe_(&recipe), driver_(driver_bytes(recipe)) {
  constexpr int64_t most_samples = 1 << 14;
  const int64_t steps = std::min({recipe.steps, recipe.loader.steps_for(3),
                                  std::max<int64_t>(most_samples / recipe.batch, 1)});
  std::vector<Microbatches> batches;
  batches.reserve(steps);
  for (int64_t step = 0; step < steps; ++step) {
    batches.push_back(recipe.training.dealt_work(recipe.loader.indices(step)));
  }
  heaviest_ = {std::ranges::max(batches, {}, total_tokens),
               std::ranges::max(batches, {}, most_tokens)};
}

MemoryEstimate MemoryEstimator::estimate(const Plan& plan, Recompute recompute) const {
  return estimate(plan, recompute, heaviest_);
}

Footprints MemoryEstimator::largest_microbatch() const {
  return lm::training_footprints(recipe_->model.config,
                                 std::ranges::max(heaviest_.back(), {}, &lm::Workload::tokens),
                                 device_of(*recipe_));
}

MemoryEstimate MemoryEstimator::without_activations(const Plan& plan) const {
  return estimate(plan, Recompute::never, {Microbatches(recipe_->microbatches)});
}

MemoryEstimate MemoryEstimator::estimate(const Plan& plan, Recompute recompute,
                                         const std::vector<Microbatches>& batches) const {
  const lm::ModelConfig& config = recipe_->model.config;
  const Model model = lm::make_model(config);
  PipeOptions options = recipe_->pipe;
  options.recompute = recompute;
  const Device device = device_of(*recipe_);

  MemoryEstimate result{driver_, std::vector<int64_t>(plan.timeline.stages.size())};
  for (const Microbatches& batch : batches) {
    // The heaviest microbatches are in the middle, so those stand for one replica's share.
    std::vector<Footprints> share(recipe_->plan_options().microbatches);
    for (size_t next = (batch.size() - share.size()) / 2; Footprints & layers : share) {
      layers = lm::training_footprints(config, batch.at(next++), device);
    }
    for (size_t stage = 0; const int64_t tensors : peak_tensor_bytes(model, options, plan, share)) {
      int64_t& bytes = result.stages[stage++];
      bytes = std::max(bytes, tensors + (device.is_cpu() ? node_overhead : 0));
    }
  }
  return result;
}

}  // namespace troupe::cli
