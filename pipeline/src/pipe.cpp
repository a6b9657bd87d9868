#include "troupe/pipeline/pipe.hpp"

#include <cmath>
#include <future>
#include <numbers>
#include <numeric>

#include "pipe_impl.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe {
namespace {

void check_rate(std::optional<double> lr) {
  if (lr && !(std::isfinite(*lr) && *lr >= 0)) throw InputError("{} is no learning rate", *lr);
}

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
  return pipeline::Coordinator(cluster).survey(devices);
}

Pipe::Pipe(Cluster& cluster, const ModelSpec& model, const PipeOptions& options)
    : impl_(std::make_shared<Impl>(cluster, model, model.make(), options)) {}

Pipe::~Pipe() = default;

StepResult Pipe::fit(const Loader& loader, const FitOptions& options) {
  const auto load_ahead = [&](int64_t step) {
    const auto policy = step < options.steps ? std::launch::async : std::launch::deferred;
    return std::async(policy, &Loader::batch, &loader, step);
  };
  StepResult result;
  for (auto next = load_ahead(steps()); steps() < options.steps;) {
    const Example batch = next.get();
    next = load_ahead(steps() + 1);
    result = train_step(batch.input, batch.target,
                        options.lr ? std::optional(options.lr(steps() + 1)) : std::nullopt);
    if (!options.on_step) continue;
    // The callback may read the same dataset, or take steps of its own.
    if (steps() < options.steps) next.wait();
    if (!options.on_step(result)) break;
    if (steps() != result.step) next = load_ahead(steps());
  }
  impl_->sync();
  return result;
}

StepResult Pipe::train_step(const Batch& input, const Batch& target, std::optional<double> lr) {
  check_rate(lr);
  impl_->accumulate(input, target, false);
  return impl_->step(lr);
}

Score Pipe::accumulate(const Batch& input, const Batch& target) {
  return impl_->accumulate(input, target, true);
}

Batch Pipe::forward(const Batch& input) { return impl_->forward(input); }

StepResult Pipe::step(std::optional<double> lr) {
  check_rate(lr);
  return impl_->step(lr);
}

Batch Pipe::predict(const Batch& input) { return impl_->predict(input); }

Score Pipe::evaluate(const Batch& input, const Batch& target) {
  pipeline::Tally tally;
  impl_->evaluate(input, target, tally);
  return tally.score();
}

Score Pipe::evaluate(const Dataset& dataset, int64_t batch) {
  if (batch < 1) throw InputError("evaluate: the batch is {}; use at least 1", batch);
  pipeline::Tally tally;
  for (int64_t first = 0; first < dataset.size(); first += batch) {
    std::vector<int64_t> indices(std::min(batch, dataset.size() - first));
    std::iota(indices.begin(), indices.end(), first);
    const Example examples = dataset.collect(indices);
    impl_->evaluate(examples.input, examples.target, tally);
  }
  return tally.score();
}

Weights Pipe::weights() { return impl_->weights(); }
void Pipe::load(const Weights& weights) { impl_->load(weights, true); }
void Pipe::save(const std::filesystem::path& path) { write_safetensors(path, weights()); }
void Pipe::load(const std::filesystem::path& path) { load(read_safetensors(path)); }
int64_t Pipe::steps() const { return impl_->steps(); }
const Plan& Pipe::plan() const { return impl_->plan(); }
const std::vector<Device>& Pipe::devices() const { return impl_->devices(); }

std::vector<MemoryStats> Pipe::memory() {
  std::vector<MemoryStats> stats;
  for (const pipeline::Done& answer : impl_->sync()) stats.push_back(answer.memory);
  return stats;
}

}  // namespace troupe
