// A stage's peak memory, found by following its actions layer by layer. The parts do not all peak
// at once: a backward pass frees activations while it makes gradients, and tied gradients are added
// up when no activation is left.

#include "troupe/pipeline/memory.hpp"

#include <algorithm>
#include <map>
#include <ranges>

#include "planning/pipe_spec.hpp"

namespace troupe {
namespace {

class StageMemory {
 public:
  StageMemory(const pipeline::Job& job, int stage, const std::vector<Footprints>& microbatches)
      : job_(&job), stage_(stage), microbatches_(&microbatches) {}

  int64_t peak() const { return peak_; }

  /// With `rounds_weights`, the stage keeps `RoundedWeights`.
  void load(bool rounds_weights) {
    for (const pipeline::TensorInfo& info : job_->inventory) {
      if (std::ranges::count(job_->stages_of(info), stage_) == 0) continue;
      held_ += info.state_bytes();
      const bool is_rounded = rounds_weights && info.is_parameter && info.held == DType::f32;
      if (is_rounded && info.shape.size() > 1) held_ += info.held_bytes() / 2;
      for (const auto& use : info.uses) {
        if (info.trained && is_dense(use)) unmade_gradients_[use.layer] += info.held_bytes();
      }
    }
  }

  void perform(const Action& action) {
    const Footprints& footprints = microbatches_->at(action.microbatch);
    const int first = job_->first_layer(action.partition);
    const auto layers = std::views::iota(first, job_->first_layer(action.partition + 1));
    const bool repeats =
        recomputes(job_->recompute, action.microbatch, static_cast<int>(microbatches_->size()));
    if (action.kind == Action::Kind::forward && repeats) {
      held_ += footprints.at(first).input;
      for (const int layer : layers) reach(footprints.at(layer).kept + footprints[layer].scratch);
      return;
    }
    if (action.kind == Action::Kind::forward ||
        (repeats && action.kind != Action::Kind::weight_gradient)) {
      if (repeats) held_ -= footprints.at(first).input;
      for (const int layer : layers) {
        held_ += footprints.at(layer).kept;
        reach(footprints[layer].scratch);
      }
    }
    if (action.kind == Action::Kind::forward || action.kind == Action::Kind::input_gradient) return;
    for (const int layer : layers | std::views::reverse) {
      held_ += std::exchange(unmade_gradients_[layer], 0);
      reach(footprints[layer].scratch);
      held_ -= footprints[layer].kept;
    }
  }

  /// A stage receives the other stages' terms of a tied gradient, and adds them up in a new matrix.
  void sum_ties() {
    for (const pipeline::TensorInfo& info : job_->inventory) {
      const std::vector<int> stages = job_->stages_of(info);
      if (!info.trained || stages.size() < 2 || std::ranges::count(stages, stage_) == 0) continue;
      const auto received = std::ranges::count_if(info.uses, [&](const auto& use) {
        return is_dense(use) && job_->stage_of(use.layer) != stage_;
      });
      held_ += (received + 1) * info.held_bytes();
    }
    reach(0);
  }

 private:
  bool is_dense(const pipeline::TensorInfo::Use& use) const {
    return job_->graphs || !microbatches_->at(0).at(use.layer).only_looks_up;
  }

  void reach(int64_t passing) { peak_ = std::max(peak_, held_ + passing); }

  const pipeline::Job* job_;
  int stage_;
  const std::vector<Footprints>* microbatches_;
  std::map<int, int64_t> unmade_gradients_;  // By layer. Each step makes its gradients anew.
  int64_t held_ = 0;
  int64_t peak_ = 0;
};

}  // namespace

std::vector<int64_t> peak_tensor_bytes(const Model& model, const PipeOptions& options,
                                       const Plan& plan,
                                       const std::vector<Footprints>& microbatches) {
  const pipeline::Job job{.inventory = pipeline::inventory_under(model, options),
                          .placement = plan.placement,
                          .balance = plan.balance,
                          .recompute = options.recompute,
                          .graphs = options.graphs};
  std::vector<int64_t> peaks;
  peaks.reserve(plan.timeline.stages.size());
  for (int stage = 0; const Timeline::Stage& work : plan.timeline.stages) {
    StageMemory memory(job, stage++, microbatches);
    memory.load(options.devices.is_cuda() && options.precision == Precision::bf16);
    for (const Timeline::Span& span : work.spans) memory.perform(span.action);
    memory.sum_ties();
    peaks.push_back(memory.peak());
  }
  return peaks;
}

int64_t driver_backup_bytes(const Model& model, const PipeOptions& options) {
  const pipeline::Inventory inventory = pipeline::inventory_under(model, options);
  int64_t bytes = 0;
  for (const pipeline::TensorInfo& info : inventory) {
    bytes += is_frozen(info) ? 0 : 2 * info.state_bytes();  // One is kept while the next arrives.
  }
  const int64_t limit =
      options.recovery.backup_bytes.value_or(pipeline::driver_backup_limit(inventory));
  return options.recovery.attempts > 0 && bytes <= limit ? bytes : 0;
}

}  // namespace troupe
