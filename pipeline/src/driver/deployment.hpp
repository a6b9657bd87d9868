#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/download.hpp"
#include "driver/common_clock.hpp"
#include "driver/coordinator.hpp"
#include "driver/pipe_spec.hpp"
#include "model/loss_sum.hpp"
#include "protocol/state.hpp"

namespace troupe::pipeline {

using Microbatches = std::vector<Batch>;

/// A pipe's stages on the workers that the cluster has now. It turns calls into passes, and decides
/// each step. After a `StageError` it can go on, and after a `NodeLoss` it can only `stop`.
class Deployment {
 public:
  /// Starts from `state`, or without one from the seed and with `steps` taken. The spec must
  /// outlive it.
  Deployment(Cluster& cluster, const PipeSpec& spec, const State* state, int64_t steps);
  std::vector<NodeLoss> stop() { return coordinator_.stop(); }

  Score accumulate(const Batch& input, const Batch& target);
  StepResult train_step(const Batch& input, const Batch& target, std::optional<double> lr);
  StepResult step(std::optional<double> lr);

  /// With a `ticket`, the stages keep their activations for `backward` or `forget` with the same.
  Microbatches forward(const Microbatches& inputs, std::optional<uint64_t> ticket);
  /// `gradients` are by microbatch, and the result has those of all the microbatches' inputs.
  Tensors backward(uint64_t ticket, const std::vector<Tensors>& gradients);
  void forget(uint64_t ticket);

  Batch predict(const Batch& input);
  Microbatches losses(const Batch& input, const Batch& target);

  /// By its position in the inventory.
  Tensor fetch(int tensor);
  /// Sets those that the model has. Their shapes must have been checked.
  void load(const Weights& weights);
  /// The state as it is now, to be read while training goes on. There may be one at a time.
  std::unique_ptr<Download> capture();

  int64_t steps() const { return steps_; }
  const StepResult& last_step() const { return last_step_; }
  /// Whether nothing has been done towards the coming step.
  bool is_between_steps() const { return pending_.microbatches == 0; }
  const Plan& plan() const { return plan_; }
  const Job& job() const { return coordinator_.job(); }
  std::vector<Done> sync();

 private:
  /// One replica's part of a batch.
  struct Share {
    Pass pass;
    int first = 0;  ///< Its first microbatch's place in the batch.
  };

  /// What has been gathered for the coming step.
  struct Pending {
    LossSum loss_sum;
    int microbatches = 0;
    bool from_loss = false;
    bool from_caller = false;
  };

  void restore(const State& state);
  /// Waits now and then, so that little is on its way at a time.
  void assign(const Assign& assignment);

  std::vector<Share> deal(Pass pass, int microbatches);
  Microbatches run(const std::vector<Share>& shares, const Microbatches& inputs,
                   const Batch* target);
  Score add_gradients(const Batch& input, const Batch& target, bool ends_step);
  /// A GPU gives results even after a bad index, and reports that only when it is asked.
  void raise_late_faults();
  void send_schedule(const Pass& pass, const Schedule& schedule);
  const Schedule& training_schedule(int microbatches);
  Microbatches split(const Batch& batch) const;

  /// Calls `act`, and leaves the stages usable if one of them fails in it.
  template <class Act>
  auto recovering(bool training, const Act& act) {
    try {
      return act();
    } catch (const StageError&) {
      if (training) pending_ = {};
      open_.clear();
      coordinator_.recover(training);
      throw;
    }
  }

  Exchange* exchange_;
  const PipeSpec* spec_;
  Coordinator coordinator_;
  CommonClock clock_;
  Plan plan_;
  std::map<int, Schedule> schedules_;  // By number of microbatches.
  uint64_t passes_ = 0;
  std::map<uint64_t, std::vector<Share>> open_;  // By ticket.
  int64_t steps_;
  StepResult last_step_;
  Pending pending_;
  int64_t assigned_bytes_ = 0;
};

/// Checks the batch, and divides it.
Microbatches split(const Batch& batch, int microbatches);

}  // namespace troupe::pipeline
