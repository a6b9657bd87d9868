#pragma once

#include <map>
#include <memory>
#include <vector>

#include "coordinator.hpp"
#include "tally.hpp"

namespace troupe {

/// The driver's side of a pipeline: it turns calls into passes, and decides each step.
class Pipe::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(Cluster& cluster, const ModelSpec& spec, const Model& model, const PipeOptions& options);

  Score accumulate(const Batch& input, const Batch& target, bool wait);
  Batch forward(const Batch& input);
  StepResult step(std::optional<double> lr);

  Batch predict(const Batch& input);
  void evaluate(const Batch& input, const Batch& target, pipeline::Tally& tally);

  Weights weights();
  void load(const Weights& weights, bool all);

  int64_t steps() const { return steps_; }
  const Plan& plan() const { return plan_; }
  const std::vector<Device>& devices() const { return coordinator_.job().devices; }
  std::vector<pipeline::Done> sync();

 private:
  class OpenPass;
  using Microbatches = std::vector<Batch>;

  /// What has been gathered for the coming step.
  struct Pending {
    pipeline::Tally tally;
    int microbatches = 0;
    bool from_loss = false;
    bool from_caller = false;
  };

  /// Sends the microbatches and the stages' lists. `pass` says what kind of pass it is.
  Microbatches run(pipeline::Pass& pass, const Microbatches& inputs, const Batch* target);
  Tensors backward(const pipeline::Pass& pass, const std::vector<Tensors>& gradients);
  /// A GPU gives results even after a bad index, and reports that only when it is asked.
  void raise_late_faults();
  void send_schedule(const pipeline::Pass& pass, const Schedule& schedule);
  const Schedule& training_schedule(int microbatches);

  /// Calls `act`, and leaves the pipe usable if a stage fails in it.
  template <class Act>
  auto recovering(bool training, const Act& act) {
    try {
      return act();
    } catch (const StageError&) {
      if (training) pending_ = {};
      coordinator_.recover(training);
      throw;
    }
  }

  int microbatches_;
  double clip_;
  pipeline::Wiring wiring_;
  pipeline::Coordinator coordinator_;
  Plan plan_;
  std::map<int, Schedule> schedules_;  // By number of microbatches.
  uint64_t passes_ = 0;
  int64_t steps_;
  Pending pending_;
};

}  // namespace troupe
