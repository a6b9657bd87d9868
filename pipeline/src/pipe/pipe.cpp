#include "troupe/pipeline/pipe.hpp"

#include <cmath>
#include <future>
#include <mutex>
#include <numbers>
#include <numeric>

#include "driver/supervisor.hpp"
#include "pipe/weight_snapshots.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe {
namespace {

using pipeline::Deployment;
using pipeline::Journal;

void check_rate(std::optional<double> lr) {
  if (lr && !(std::isfinite(*lr) && *lr >= 0)) throw InputError("{} is no learning rate", *lr);
}

void add_losses(pipeline::Supervisor& pipe, const Example& batch, pipeline::LossSum& loss_sum) {
  pipe.heed_interrupt();
  for (const Batch& loss : pipe.read(&Deployment::losses, batch.input, batch.target))
    loss_sum.add(loss);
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
  return [=](int64_t step) {
    if (step <= warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
    if (step >= steps) return floor;
    const double progress =
        static_cast<double>(step - warmup) / static_cast<double>(steps - warmup);
    return floor + (peak - floor) * (1 + std::cos(std::numbers::pi * progress)) / 2;
  };
}

std::vector<Capacity> survey(Cluster& cluster, const Devices& devices) {
  return pipeline::Coordinator(cluster, cluster.workers(), cluster.options().replicas)
      .survey(devices);
}

Pipe::Pipe(Cluster& cluster, const ModelSpec& model, const PipeOptions& options)
    : supervisor_(std::make_shared<pipeline::Supervisor>(cluster, model, options)),
      snapshots_(std::make_unique<pipeline::WeightSnapshots>(supervisor_)) {}

Pipe::~Pipe() = default;

// The journal keeps only each step's number, and reads its batch again if it must.
StepResult Pipe::fit(const Loader& loader, const FitOptions& options) try {
  supervisor_->borrow(loader, steps() < options.steps);
  ReadAhead batches(loader, options.steps);
  StepResult result;
  for (bool goes_on = true; goes_on && steps() < options.steps;) {
    supervisor_->heed_interrupt();
    const int64_t step = steps();
    const Example batch = batches.take(step);
    const auto lr = options.lr ? std::optional(options.lr(step + 1)) : std::nullopt;
    check_rate(lr);
    const auto again = [&batches, step, lr](Deployment& stages) {
      const Example same = batches.read(step);
      stages.train_step(same.input, same.target, lr);
    };
    snapshots_->before_step();
    supervisor_->perform(
        [&](Deployment& stages) { result = stages.train_step(batch.input, batch.target, lr); },
        [&] {
          return Journal::Entry{.effect = Journal::Effect::step, .deed = again, .borrows = true};
        });
    if (!options.on_step) continue;
    batches.pause();  // The callback may read the same dataset.
    goes_on = options.on_step(result);
  }
  supervisor_->return_loader();
  return result;
} catch (...) {
  supervisor_->lose_loader();
  throw;
}

StepResult Pipe::train_step(const Batch& input, const Batch& target, std::optional<double> lr) {
  check_rate(lr);
  supervisor_->heed_interrupt();
  snapshots_->before_step();
  return supervisor_->change(Journal::Effect::step, &Deployment::train_step, input, target, lr);
}

Score Pipe::accumulate(const Batch& input, const Batch& target) {
  supervisor_->heed_interrupt();
  return supervisor_->change(Journal::Effect::gradients, &Deployment::accumulate, input, target);
}

StepResult Pipe::step(std::optional<double> lr) {
  check_rate(lr);
  snapshots_->before_step();
  return supervisor_->change(Journal::Effect::step, &Deployment::step, lr);
}

Batch Pipe::predict(const Batch& input) {
  supervisor_->heed_interrupt();
  return supervisor_->read(&Deployment::predict, input);
}

Score Pipe::evaluate(const Batch& input, const Batch& target) {
  pipeline::LossSum loss_sum;
  add_losses(*supervisor_, {input, target}, loss_sum);
  return loss_sum.score();
}

Score Pipe::evaluate(const Dataset& dataset, int64_t batch) {
  if (batch < 1) throw InputError("evaluate: the batch is {}; use at least 1", batch);
  pipeline::LossSum loss_sum;
  for (int64_t first = 0; first < dataset.size(); first += batch) {
    std::vector<int64_t> indices(std::min(batch, dataset.size() - first));
    std::iota(indices.begin(), indices.end(), first);
    add_losses(*supervisor_, dataset.collect(indices), loss_sum);
  }
  return loss_sum.score();
}

Weights Pipe::weights() { return snapshots_->take(); }

void Pipe::load(const Weights& weights) {
  snapshots_->before_load(weights);
  supervisor_->load(weights, false);
}

void Pipe::load(const std::filesystem::path& path) {
  const Weights weights = read_safetensors(path);
  snapshots_->before_load(weights);
  supervisor_->load(weights, true);
}

void Pipe::save(const std::filesystem::path& path) { write_safetensors(path, weights()); }
void Pipe::checkpoint() { supervisor_->checkpoint(); }

int64_t Pipe::steps() const { return supervisor_->steps(); }
const Plan& Pipe::plan() const { return supervisor_->plan(); }
const std::vector<Cluster::Worker>& Pipe::workers() const { return supervisor_->job().workers; }
const std::vector<Device>& Pipe::devices() const { return supervisor_->job().devices; }

std::vector<MemoryStats> Pipe::memory() {
  std::vector<MemoryStats> stats;
  for (const pipeline::Done& answer : supervisor_->read(&Deployment::sync)) {
    stats.push_back(answer.memory);
  }
  return stats;
}

}  // namespace troupe
