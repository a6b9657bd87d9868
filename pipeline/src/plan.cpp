#include "troupe/pipeline/plan.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/ranges.h>

namespace troupe {
namespace {

/// A schedule whose cuts are still to be chosen.
class Candidate {
 public:
  Candidate(const std::vector<Cost>& layers, const std::vector<Capacity>& stages, Schedule schedule,
            Recompute recompute)
      : layers_(&layers), stages_(&stages), schedule_(std::move(schedule)), recompute_(recompute) {}

  const std::vector<int>& placement() const { return schedule_.placement; }

  Timeline simulate(const std::vector<int>& sizes) const {
    std::vector<Cost> costs;
    auto layer = layers_->begin();
    for (size_t partition = 0; partition < sizes.size(); ++partition) {
      const double speed = (*stages_)[placement()[partition]].speed;
      Cost& sum = costs.emplace_back(Cost{0, 0, 0});
      for (const auto end = layer + sizes[partition]; layer != end; ++layer) {
        sum.forward += layer->forward / speed;
        sum.input_gradient += layer->input_gradient / speed;
        sum.weight_gradient += layer->weight_gradient / speed;
        sum.state_bytes += layer->state_bytes;
        sum.activation_bytes += layer->activation_bytes;
      }
    }
    return troupe::simulate(schedule_, costs, recompute_);
  }

  /// Lower is better: first the bytes that do not fit, and then the time.
  std::pair<int64_t, double> rate(const Timeline& timeline) const {
    int64_t excess = 0;
    for (size_t i = 0; i < stages_->size(); ++i) {
      excess += std::max<int64_t>(timeline.stages[i].peak_bytes - (*stages_)[i].bytes, 0);
    }
    return {excess, timeline.duration};
  }

  std::vector<int> choose_cuts() const {
    std::vector<Capacity> shares;
    for (const int stage : placement()) {
      shares.push_back({(*stages_)[stage].speed,
                        (*stages_)[stage].bytes / std::ranges::count(placement(), stage)});
    }
    try {
      return improve(balance(*layers_, shares));
    } catch (const InputError&) {
      // The sizes are estimates, and too high for a pipe that only evaluates. So a model that seems
      // not to fit may still try. Any other fault is found again.
      for (Capacity& share : shares) share.bytes = Capacity().bytes;
      return improve(balance(*layers_, shares));
    }
  }

 private:
  /// Moves one layer's worth from any partition to any other, for as long as that helps. The effort
  /// is bounded in simulated actions, and not in time, so that the result is always the same.
  std::vector<int> improve(std::vector<int> sizes) const {
    constexpr int64_t effort = 600'000;
    int64_t trials = effort / (std::ssize(schedule_.actions) * std::ssize(schedule_.actions[0]));
    auto best = rate(simulate(sizes));
    const size_t moves = sizes.size() * sizes.size();
    for (size_t move = 0, failures = 0; failures < moves && trials > 0; move = (move + 1) % moves) {
      ++failures;
      std::vector<int> moved = sizes;
      ++moved[move % sizes.size()];
      if (--moved[move / sizes.size()] == 0 || moved == sizes) continue;
      --trials;
      if (const auto rating = rate(simulate(moved)); rating < best) {
        best = rating;
        sizes = std::move(moved);
        failures = 0;
      }
    }
    return sizes;
  }

  const std::vector<Cost>* layers_;
  const std::vector<Capacity>* stages_;
  Schedule schedule_;
  Recompute recompute_;
};

void check(const std::vector<Cost>& layers, const std::vector<Capacity>& stages,
           const PlanOptions& options) {
  if (options.microbatches < 1)
    throw InputError("{} microbatches; use at least 1", options.microbatches);
  if (stages.empty() || stages.size() > layers.size()) {
    throw InputError("split: {} layers cannot fill {} stages; use at most {}", layers.size(),
                     stages.size(), layers.size());
  }
  const auto usable = [](const Cost& cost) {
    return std::isfinite(cost.time()) &&
           std::min({cost.forward, cost.input_gradient, cost.weight_gradient}) >= 0;
  };
  if (!std::ranges::all_of(layers, usable) ||
      !std::ranges::all_of(stages, [](const Capacity& stage) { return stage.speed > 0; })) {
    throw InputError("split: costs must be finite and not negative, and speeds positive");
  }
  const std::vector<int>& sizes = options.balance;
  if (!sizes.empty() &&
      (std::ranges::min(sizes) < 1 ||
       std::reduce(sizes.begin(), sizes.end(), int64_t{0}) != std::ssize(layers))) {
    throw InputError("split: the balance {} must be positive and add up to the {} layers", sizes,
                     layers.size());
  }
}

/// `scheduler`'s name, if it gives what a built-in one gives.
std::string name_of(const Schedule& schedule, int stages, int microbatches) {
  for (const auto& [name, scheduler] : schedules::all()) {
    if (scheduler(stages, microbatches).actions == schedule.actions) return name;
  }
  return "custom";
}

}  // namespace

Plan make_plan(const std::vector<Cost>& layers, const std::vector<Capacity>& stages,
               const PlanOptions& options) {
  check(layers, stages, options);
  const auto stage_count = static_cast<int>(stages.size());
  std::vector<schedules::Named> choices = schedules::all();
  if (options.schedule) {
    const Schedule given = options.schedule(stage_count, options.microbatches);
    validate(given, stage_count, options.microbatches);
    choices = {{name_of(given, stage_count, options.microbatches), options.schedule}};
  }

  std::optional<Plan> best;
  std::pair<int64_t, double> to_beat;
  std::string first_refusal;
  for (const auto& [name, scheduler] : choices) try {
      const Candidate candidate(layers, stages, scheduler(stage_count, options.microbatches),
                                options.recompute);
      const size_t partitions = candidate.placement().size();
      if (!options.balance.empty() && options.balance.size() != partitions) {
        throw InputError("split: the balance has {} entries, but {} on {} stages has {} partitions",
                         options.balance.size(), name, stage_count, partitions);
      }
      std::vector<int> sizes = options.balance.empty() ? candidate.choose_cuts() : options.balance;
      Timeline timeline = candidate.simulate(sizes);
      if (const auto rating = candidate.rate(timeline); !best || rating < to_beat) {
        // Later choices send more messages, which the simulation does not charge for.
        to_beat = {rating.first, 0.99 * rating.second};
        best = {name, scheduler, candidate.placement(), std::move(sizes), std::move(timeline)};
      }
    } catch (const InputError& refusal) {
      if (first_refusal.empty()) first_refusal = refusal.what();
    }
  if (!best) throw InputError(first_refusal);
  return *std::move(best);
}

}  // namespace troupe
