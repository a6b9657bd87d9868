#include "troupe/pipeline/pipe.hpp"

#include <cmath>
#include <future>
#include <mutex>
#include <numeric>

#include "pipe/driver_client.hpp"
#include "pipe/weight_snapshots.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe {
namespace {

using pipeline::RateCurve;
using pipeline::RunBatch;

void check_rate(std::optional<double> lr) {
  if (lr && !(std::isfinite(*lr) && *lr >= 0)) throw InputError("{} is no learning rate", *lr);
}

void add_losses(pipeline::DriverClient& driver, const Example& batch, pipeline::LossSum& sum) {
  for (const Batch& loss : driver.run({{.with_loss = true}, batch.input, batch.target}).outputs) {
    sum.add(loss);
  }
}

Example read_batch(const Dataset& dataset, const std::vector<int64_t>& indices,
                   const Collate& collate) {
  if (!collate) return dataset.collect(indices);
  std::vector<Example> samples;
  samples.reserve(indices.size());
  for (const int64_t index : indices) samples.push_back(dataset.get(index));
  return collate(std::move(samples));
}

/// A curve that gives `lr` at the step in hand. The journal keeps one entry for all the consecutive
/// steps that share a curve.
std::optional<RateCurve> curve_of(const FitOptions& options, std::optional<double> lr) {
  if (const auto* curve = options.lr.target<RateCurve>()) return *curve;
  return lr ? std::optional(RateCurve{.floor = *lr}) : std::nullopt;
}

/// Reads a loader's next batch on another thread, and one batch at a time.
class ReadAhead {
 public:
  ReadAhead(const Loader& loader, int64_t steps) : loader_(&loader), steps_(steps) {}

  Example read(int64_t step) {
    const std::scoped_lock lock(mutex_);
    return loader_->batch(step);
  }

  /// Also starts on the step after it.
  Example take(int64_t step) {
    Example batch = next_.valid() && next_step_ == step ? next_.get() : read(step);
    next_step_ = step + 1;
    if (next_step_ < steps_)
      next_ = std::async(std::launch::async, &ReadAhead::read, this, next_step_);
    return batch;
  }

  void pause() const {
    if (next_.valid()) next_.wait();
  }

 private:
  const Loader* loader_;
  int64_t steps_;
  std::mutex mutex_;
  int64_t next_step_ = 0;
  std::future<Example> next_;
};

}  // namespace

std::function<double(int64_t)> warmup_cosine(double peak, double floor, int64_t warmup,
                                             int64_t steps) {
  return RateCurve{peak, floor, warmup, steps};
}

Pipe::Pipe(Cluster& cluster, const ModelSpec& model, const PipeOptions& options)
    : driver_(std::make_shared<pipeline::DriverClient>(cluster, model, options)),
      snapshots_(std::make_unique<pipeline::WeightSnapshots>(driver_)) {
  driver_->start();
}

Pipe::~Pipe() = default;

StepResult Pipe::fit(const Loader& loader, const FitOptions& options) {
  ReadAhead batches(loader, options.steps);
  StepResult result;
  const auto read_again = [&batches](int64_t step) { return batches.read(step); };
  driver_->with_loader(loader, steps() < options.steps, read_again, [&] {
    for (bool goes_on = true; goes_on && steps() < options.steps;) {
      const int64_t step = steps();
      const Example batch = batches.take(step);
      const auto lr = options.lr ? std::optional(options.lr(step + 1)) : std::nullopt;
      check_rate(lr);
      RunBatch operation = RunBatch::train_step(batch, lr);
      operation.fit = {step + 1, curve_of(options, lr)};
      snapshots_->before_step();
      result = driver_->run(std::move(operation)).step;
      if (!options.on_step) continue;
      batches.pause();  // The callback may read the same dataset.
      goes_on = options.on_step(result);
    }
  });
  return result;
}

StepResult Pipe::train_step(const Batch& input, const Batch& target, std::optional<double> lr) {
  check_rate(lr);
  snapshots_->before_step();
  return driver_->run(RunBatch::train_step({input, target}, lr)).step;
}

Score Pipe::accumulate(const Batch& input, const Batch& target) {
  const pipeline::Pass kind{.training = true, .with_loss = true, .for_backward = true};
  const StepResult result = driver_->run({kind, input, target}).step;
  return {result.loss, result.count, result.metrics};
}

StepResult Pipe::step(std::optional<double> lr) {
  check_rate(lr);
  snapshots_->before_step();
  return driver_->perform(pipeline::TakeStep{lr}).step;
}

Batch Pipe::predict(const Batch& input) { return gather(driver_->run({.input = input}).outputs); }

std::optional<Batch> Pipe::predict_cached(std::vector<Batch> inputs, uint64_t& session) {
  for (Batch& input : inputs) input = pipeline::detached(input, false);
  pipeline::Outcome outcome =
      driver_->perform(pipeline::RunCached{std::move(inputs), std::exchange(session, 0)});
  session = outcome.session;
  if (session == 0) return std::nullopt;
  return std::move(outcome.outputs.front());
}

Score Pipe::evaluate(const Batch& input, const Batch& target) {
  pipeline::LossSum loss_sum;
  add_losses(*driver_, {input, target}, loss_sum);
  return loss_sum.score();
}

Score Pipe::evaluate(const Dataset& dataset, int64_t batch, const Collate& collate) {
  if (batch < 1) throw InputError("evaluate: the batch is {}; use at least 1", batch);
  pipeline::LossSum loss_sum;
  for (int64_t first = 0; first < dataset.size(); first += batch) {
    std::vector<int64_t> indices(std::min(batch, dataset.size() - first));
    std::iota(indices.begin(), indices.end(), first);
    add_losses(*driver_, read_batch(dataset, indices, collate), loss_sum);
  }
  return loss_sum.score();
}

Weights Pipe::weights() { return snapshots_->take(); }

void Pipe::load(const Weights& weights) { driver_->load(snapshots_->before_load(weights), false); }

void Pipe::load(const std::filesystem::path& path) {
  driver_->load(snapshots_->before_load(read_safetensors(path)), true);
}

void Pipe::save(const std::filesystem::path& path) { write_safetensors(path, weights()); }
void Pipe::checkpoint() { driver_->checkpoint(); }

int64_t Pipe::steps() const { return driver_->steps(); }
const Plan& Pipe::plan() const { return driver_->layout().plan; }
const std::vector<Cluster::Worker>& Pipe::workers() const { return driver_->layout().mesh.workers; }
const std::vector<Device>& Pipe::devices() const { return driver_->layout().mesh.devices; }

std::vector<MemoryStats> Pipe::memory() { return driver_->perform(pipeline::AwaitStages{}).memory; }

}  // namespace troupe
