#include "run/reference.hpp"

#include <numeric>
#include <span>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "console/progress.hpp"
#include "run/model_source.hpp"
#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::cli {
namespace {

using LogOdds = std::map<std::string, double>;

struct UnscoredPair {
  lm::Samples* samples;
  int64_t index;
};

std::string checksum_of(const lm::PreferencePair& pair) {
  Checksum checksum;
  for (const Example& answer : {pair.chosen, pair.rejected}) {
    checksum.add(answer.input.tensor()).add(answer.target.tensor());
  }
  return checksum.text();
}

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
int64_t score_pass(Pipe& pipe, std::span<const UnscoredPair> pairs, LogOdds& known) {
  std::vector<Batch> inputs;
  std::vector<Batch> targets;
  lm::Workload work;
  for (const auto& [samples, index] : pairs) {
    const auto [input, target] = lm::pack_pairs({samples->pair(index)}, 1);
    inputs.push_back(input);
    targets.push_back(target);
    work += samples->work(index);
  }
  const Tensor log_probabilities = pipe.predict(Batch::dealt(inputs)).tensor();
  int64_t first = 0;
  for (size_t i = 0; const auto& [samples, index] : pairs) {
    const int64_t labels = samples->work(index).labels;
    const Tensor own = log_probabilities.narrow(0, std::exchange(first, first + labels), labels);
    const double odds = lm::log_odds(own, targets[i++]).item();
    samples->set_reference(index, odds);
    known[checksum_of(samples->pair(index))] = odds;
  }
  return work.tokens;
}

void score_all(Cluster& cluster, const Recipe& recipe, std::span<const UnscoredPair> pairs,
               LogOdds& known) {
  using Clock = std::chrono::steady_clock;
  constexpr int pairs_per_pass = 16;
  say(fmt::format("scoring {} with the reference model",
                  count_of(std::ssize(pairs), "pair", "pairs")));
  PipeOptions options = recipe.pipe;
  options.frozen = {"*"};
  options.microbatches = pairs_per_pass;
  options.graphs = false;
  Pipe pipe(cluster, lm::model_spec(recipe.model.config), options);
  Progress progress((std::ssize(pairs) + pairs_per_pass - 1) / pairs_per_pass, {}, "batch");
  const Clock::time_point start = Clock::now();
  for (int64_t done = 0; !pairs.empty();) {
    const auto some = pairs.first(std::min<size_t>(pairs.size(), pairs_per_pass));
    pairs = pairs.subspan(some.size());
    const Clock::time_point before = Clock::now();
    const int64_t tokens = score_pass(pipe, some, known);
    progress.step(++done, {}, tokens, Clock::now() - before, Clock::now() - start);
  }
}

}  // namespace

ReferenceScores::ReferenceScores(std::filesystem::path path, const Recipe& recipe,
                                 const CheckpointOptions& checkpoints)
    : path_(std::move(path)),
      run_(fmt::format("{} {} {} {}", checkpoints.identity,
                       lm::model_spec(recipe.model.config).identity,
                       describe_weights(recipe.model.weights), to_string(recipe.pipe.precision))) {
  if (checkpoints.earlier != CheckpointOptions::Earlier::resume) return;
  try {
    const InputFile file(path_);
    const auto stored = nlohmann::json::parse(file.read(0, file.size()));
    stored.at("log_odds").get_to(log_odds_);
    if (stored.at("checksum") != checksum()) log_odds_.clear();
  } catch (const std::exception&) {
    log_odds_.clear();
  }
}

std::string ReferenceScores::checksum() const {
  return Checksum().add(run_).add(nlohmann::json(log_odds_).dump()).text();
}

void ReferenceScores::save() const {
  if (path_.empty()) return;
  AtomicFile file(path_);
  file.write(nlohmann::json{{"checksum", checksum()}, {"log_odds", log_odds_}}.dump());
  file.commit();
}

void ReferenceScores::measure(Cluster& cluster, Recipe& recipe) {
  std::vector<UnscoredPair> unscored;
  const auto look_up = [&](lm::Samples& samples, const std::vector<int64_t>& indices) {
    for (const int64_t index : indices) {
      const auto known = log_odds_.find(checksum_of(samples.pair(index)));
      if (known == log_odds_.end()) {
        unscored.push_back({&samples, index});
      } else {
        samples.set_reference(index, known->second);
      }
    }
  };
  look_up(recipe.training_samples, trained_indices(recipe));
  look_up(recipe.validation_samples, all_indices(recipe.validation));
  if (!unscored.empty()) score_all(cluster, recipe, unscored, log_odds_);
}

}  // namespace troupe::cli
