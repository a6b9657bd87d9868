#include "run/reference.hpp"

#include <numeric>
#include <span>

#include "console/progress.hpp"

namespace troupe::cli {
namespace {

std::vector<int64_t> all_indices(const Dataset& samples) {
  std::vector<int64_t> indices(samples.size());
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

std::vector<int64_t> trained_indices(const Recipe& recipe) {
  if (recipe.steps >= recipe.loader.steps_for(1)) return all_indices(recipe.training);
  std::vector<int64_t> indices;
  for (int64_t step = 0; step < recipe.steps; ++step) {
    std::ranges::copy(recipe.loader.indices(step), std::back_inserter(indices));
  }
  return indices;
}

/// One pass, with a microbatch for each pair. Returns its tokens.
int64_t measure_pairs(Pipe& pipe, lm::Samples& samples, std::span<const int64_t> indices) {
  std::vector<Batch> inputs;
  std::vector<Batch> targets;
  lm::Workload work;
  for (const int64_t index : indices) {
    const auto [input, target] = lm::pack_pairs({samples.pair(index)}, 1);
    inputs.push_back(input);
    targets.push_back(target);
    work += samples.work(index);
  }
  const Tensor log_probabilities = pipe.predict(Batch::dealt(inputs)).tensor();
  int64_t first = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    const int64_t labels = samples.work(indices[i]).labels;
    const Tensor own = log_probabilities.narrow(0, std::exchange(first, first + labels), labels);
    samples.set_reference(indices[i], lm::log_odds(own, targets[i]).item());
  }
  return work.tokens;
}

}  // namespace

void measure_reference(Cluster& cluster, Recipe& recipe) {
  using Clock = std::chrono::steady_clock;
  constexpr int pairs_per_pass = 16;
  std::vector<std::pair<lm::Samples*, std::span<const int64_t>>> passes;
  const std::vector<int64_t> trained = trained_indices(recipe);
  const std::vector<int64_t> held_out = all_indices(recipe.validation);
  for (auto [samples, rest] : {std::pair(&recipe.training_samples, std::span(trained)),
                               std::pair(&recipe.validation_samples, std::span(held_out))}) {
    for (; !rest.empty(); rest = rest.subspan(passes.back().second.size())) {
      passes.emplace_back(samples, rest.first(std::min<size_t>(rest.size(), pairs_per_pass)));
    }
  }
  say(fmt::format("scoring {} with the reference model",
                  count_of(std::ssize(trained) + std::ssize(held_out), "pair", "pairs")));

  PipeOptions options = recipe.pipe;
  options.frozen = {"*"};
  options.microbatches = pairs_per_pass;
  options.graphs = false;
  Pipe pipe(cluster, lm::model_spec(recipe.model.config), options);
  Progress progress(std::ssize(passes), {}, "batch");
  const Clock::time_point start = Clock::now();
  for (int64_t done = 0; const auto& [samples, indices] : passes) {
    const Clock::time_point before = Clock::now();
    const int64_t tokens = measure_pairs(pipe, *samples, indices);
    progress.step(++done, {}, tokens, Clock::now() - before, Clock::now() - start);
  }
}

}  // namespace troupe::cli
