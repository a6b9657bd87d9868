#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/cluster.hpp"
#include "troupe/pipeline/data.hpp"
#include "troupe/pipeline/devices.hpp"
#include "troupe/pipeline/loss.hpp"
#include "troupe/pipeline/model.hpp"
#include "troupe/pipeline/optimizer.hpp"
#include "troupe/pipeline/plan.hpp"
#include "troupe/pipeline/profile.hpp"
#include "troupe/pipeline/recovery.hpp"
#include "troupe/tensor/precision.hpp"

namespace troupe {

namespace pipeline {
class DriverClient;
class WeightSnapshots;
}  // namespace pipeline

/// Sums over some examples, each divided by the count.
struct Score {
  double loss = 0;
  double count = 0;
  std::map<std::string, double> metrics;
};

struct StepResult : Score {
  int64_t step = 0;  ///< From 1.
  double lr = 0;
  double grad_norm = 0;  ///< Before clipping.
  /// False if the loss or a gradient was not finite. No weight or statistic has changed then.
  bool applied = false;
  std::vector<StageProfile> stages;
};

struct PipeOptions {
  /// Of all the replicas together. A batch with fewer rows makes one microbatch per row.
  int microbatches = 8;
  std::string loss = "cross_entropy";
  OptimizerSpec optimizer;
  /// A parameter belongs to the first group that matches it, and otherwise to `optimizer`.
  std::vector<ParameterGroup> groups;
  /// Patterns of parameters that are not trained, beside those that their layers freeze.
  std::vector<std::string> frozen;
  /// The largest norm of all the gradients together; 0 for no limit.
  double clip = 0;
  uint64_t seed = 0;
  /// Values to start with, for all the model's tensors or for some. The rest come from `seed`,
  /// and then a name that the model lacks is an `InputError`.
  Weights weights;
  /// The steps that those have behind them. Batches, rates and random numbers go on from there.
  int64_t steps_taken = 0;

  // These change the speed and the memory, and never the results.

  Scheduler schedule;        ///< By default the built-in one that is fastest in simulation.
  std::vector<int> balance;  ///< Layers per partition; by default worked out from `costs`.
  std::vector<Cost> costs;   ///< One per layer; by default `estimated_costs`.
  Recompute recompute = Recompute::never;
  /// Whether a stage replays its training passes from graphs, once their shapes repeat. Layers and
  /// the loss must then do nothing on the host that matters, such as reading a tensor's value.
  bool graphs = false;

  // These do change the results, though on any one kind of device the split still does not.

  Devices devices;  ///< Batches, results and weights are in host memory all the same.
  Precision precision = Precision::fp32;

  CheckpointOptions checkpoints;
  RecoveryOptions recovery;
  /// These two are called on the thread that calls the pipe, and must not use it. By default, every
  /// event but `checkpoint` and `weights` is a line on standard error.
  std::function<void(const PipeEvent&)> on_event;
  /// For each step that is taken again after a rollback.
  std::function<void(const StepResult&)> on_replay;
};

struct FitOptions {
  /// Ends after this step. Steps that the pipe has already taken count.
  int64_t steps = 0;
  /// The learning rate of a step, from 1; by default the optimizer's.
  std::function<double(int64_t step)> lr;
  /// Called once after each step, and may use the pipe. Returning false ends the training.
  std::function<bool(const StepResult&)> on_step;
};

/// Up from 0 to `peak` over `warmup` steps, and then down a cosine to `floor` at step `steps`.
std::function<double(int64_t)> warmup_cosine(double peak, double floor, int64_t warmup,
                                             int64_t steps);

/// Asks each running node for its speed, free memory and link, as a `Pipe` does before it plans.
/// Local nodes count as equal, unless only some of them have GPUs.
std::vector<Capacity> survey(Cluster& cluster, const Devices& devices = {});

/// A layer, a loss or an optimizer threw. The message names the stage, layer and microbatch.
class StageError : public Error {
 public:
  using Error::Error;
};

/// A model that is split over a cluster, one stage per worker. The weights come out bit for bit the
/// same however it is split.
///
/// After a `StageError` in training, no weight has changed, the step's gradients are gone, and the
/// pipe can go on. When a node is lost, the call that meets the loss rolls back, replays and
/// carries on, with the same results. If that cannot be done it throws a `NodeError`, after which
/// the pipe is of no more use. One thread at a time may call it, and the cluster must outlive it.
///
/// While a pipe has a folder for checkpoints, SIGINT, SIGTERM, SIGHUP and SIGUSR1 make its next
/// pass write a checkpoint and throw `Interrupted` instead.
class Pipe {
 public:
  Pipe(Cluster& cluster, const ModelSpec& model, const PipeOptions& options = {});
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe();

  /// Trains on the loader's batches for the steps that are left, and ends with a checkpoint if it
  /// has a folder. Returns the last step's result.
  StepResult fit(const Loader& loader, const FitOptions& options);

  /// `accumulate` and `step` in one. `lr` replaces the optimizer's rate for this step, and scales
  /// each group's in proportion.
  StepResult train_step(const Batch& input, const Batch& target, std::optional<double> lr = {});

  /// Adds a batch's gradients to the coming step, which then equals one on all its batches at once.
  Score accumulate(const Batch& input, const Batch& target);

  /// The output in training mode, for a loss of the caller's own. A backward pass from that adds to
  /// the coming step's gradients as they are, and goes on into `input`. It runs in GPipe's order.
  Batch forward(const Batch& input);

  /// Clips the gradients gathered since the last step, and has each stage update its weights.
  StepResult step(std::optional<double> lr = {});

  /// These run in evaluation mode, and keep no activations.
  Batch predict(const Batch& input);
  Score evaluate(const Batch& input, const Batch& target);
  Score evaluate(const Dataset& dataset, int64_t batch, const Collate& collate = {});

  /// For generating: starts a pass for each input, and waits only for the oldest pass that is under
  /// way. So several are in flight, and all stages work at once. An input is one microbatch, and
  /// runs in evaluation mode on the first replica, through `BatchLayer::forward_cached`.
  ///
  /// A `session` of 0 begins with empty caches, and is set to name them. The session ends when a
  /// node is lost, layers move or throw, or the pipe runs another kind of pass or changes its
  /// weights. Then the result is empty, `session` is 0 again, and the passes that were under way
  /// are gone.
  std::optional<Batch> predict_cached(std::vector<Batch> inputs, uint64_t& session);

  /// Parameters and buffers as they are now, under names that do not depend on the split. Each
  /// stays on its stage until it is read or is about to change. Reading one throws if the pipe has
  /// ended before that, or if the driver had no room for a copy.
  Weights weights();
  /// Sets every parameter and buffer. If one is missing or has another shape, none changes.
  void load(const Weights& weights);
  /// The same, as a safetensors file.
  void save(const std::filesystem::path& path);
  void load(const std::filesystem::path& path);
  /// Writes a checkpoint of the last step, unless there is one, and returns once it is on disk.
  void checkpoint();

  int64_t steps() const;

  // These may change with any call that meets a lost, a new or a slow node. With replicas, the
  // lists have the first one's stages, and then the next one's.

  const Plan& plan() const;
  const std::vector<Cluster::Worker>& workers() const;
  /// Where each stage computes. A GPU has the number that it has in the stage's process.
  const std::vector<Device>& devices() const;
  /// The allocator of each stage's device. Stages that share that and a process report the same.
  std::vector<MemoryStats> memory();

 private:
  std::shared_ptr<pipeline::DriverClient> driver_;
  std::unique_ptr<pipeline::WeightSnapshots> snapshots_;
};

}  // namespace troupe
