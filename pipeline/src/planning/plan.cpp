// The planner: chooses a schedule, and the cuts that divide the layers among its partitions.
//
// For each schedule, `balance` gives a first split that minimizes the slowest partition. A local
// search then moves one layer at a time, and if there are few enough splits, all are tried. Each
// split is rated by simulating a step.

#include "troupe/pipeline/plan.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/ranges.h>

#include "planning/link_costs.hpp"

namespace troupe {
namespace {

/// A schedule whose cuts are still to be chosen.
class Candidate {
 public:
  Candidate(const std::vector<Cost>& layers, const std::vector<Capacity>& stages, Schedule schedule,
            const PlanOptions& options)
      : layers_(&layers),
        stages_(&stages),
        links_(layers, stages),
        schedule_(std::move(schedule)),
        microbatches_(options.microbatches),
        recompute_(options.recompute) {}

  const std::vector<int>& placement() const { return schedule_.placement; }

  Timeline simulate(const std::vector<int>& sizes) const {
    return troupe::simulate(schedule_, partition_costs(sizes), recompute_, hops(sizes));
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
      return best_of_all(improve(balance(*layers_, shares)));
    } catch (const InputError&) {
      // The sizes are estimates, and too high for a pipe that only evaluates. So a model that seems
      // not to fit is planned again without memory limits. Any other error is thrown again by this
      // second attempt.
      for (Capacity& share : shares) share.bytes = Capacity().bytes;
      return best_of_all(improve(balance(*layers_, shares)));
    }
  }

 private:
  /// The search is bounded in simulated actions, and not in time, so that the result is always the
  /// same.
  int64_t trial_budget() const {
    constexpr int64_t effort = 600'000;
    return effort / (std::ssize(schedule_.actions) * std::ssize(schedule_.actions[0]));
  }

  static std::vector<int> partitions_by_layer(const std::vector<int>& sizes) {
    std::vector<int> partition_of;
    for (int partition = 0; const int size : sizes)
      partition_of.insert(partition_of.end(), size, partition++);
    return partition_of;
  }

  /// All that a partition sends to other stages counts as going to the next partition.
  std::vector<Hop> hops(const std::vector<int>& sizes) const {
    std::vector<Hop> hops(sizes.size());
    if (links_.are_free()) return hops;
    const std::vector<int> partition_of = partitions_by_layer(sizes);
    std::vector<int64_t> bytes(sizes.size());
    for (size_t index = 0; const Cost& layer : *layers_) {
      const int own = partition_of[index++];
      for (const Cost::Delivery& delivery : layer.deliveries) {
        const bool leaves = placement()[partition_of[delivery.to]] != placement()[own];
        bytes[own] += leaves ? delivery.bytes : 0;
      }
    }
    for (size_t i = 0; i + 1 < hops.size(); ++i) {
      hops[i] = links_.hop(placement()[i], placement()[i + 1], bytes[i]);
    }
    return hops;
  }

  std::vector<Cost> partition_costs(const std::vector<int>& sizes) const {
    const std::vector<int> partition_of = partitions_by_layer(sizes);
    const auto speed = [&](int partition) { return (*stages_)[placement()[partition]].speed; };

    std::vector costs(sizes.size(), Cost{0, 0, 0});
    for (size_t index = 0; const Cost& layer : *layers_) {
      const int own = partition_of[index++];
      Cost& sum = costs[own];
      sum.forward += layer.forward / speed(own);
      sum.input_gradient += layer.input_gradient / speed(own);
      sum.weight_gradient += layer.weight_gradient / speed(own);
      sum.update += layer.update / speed(own);
      sum.state_bytes += layer.state_bytes;
      sum.activation_bytes += layer.activation_bytes;
      for (const auto& [to, time, bytes] : layer.deliveries) {
        if (placement()[partition_of[to]] == placement()[own]) continue;
        for (const int end : {own, partition_of[to]}) {
          costs[end].forward += time / speed(end);
          costs[end].input_gradient += time / speed(end);
        }
      }
      const int other = layer.tied_to < 0 ? own : partition_of[layer.tied_to];
      if (placement()[other] == placement()[own]) continue;
      // Both stages update the weight, and exchanging its gradient takes each about as long again.
      const Hop hop = links_.hop(placement()[own], placement()[other], layer.tied_bytes);
      sum.update += 2 * layer.tied_update / speed(own) + hop.sending;
      costs[other].update += layer.tied_update / speed(other) + hop.sending;
    }
    return costs;
  }

  /// No step is shorter than its busiest stage's work.
  double least_duration(const std::vector<int>& sizes) const {
    std::vector<double> busy(stages_->size());
    for (size_t partition = 0; const Cost& cost : partition_costs(sizes)) {
      busy[placement()[partition++]] += microbatches_ * cost.time() + cost.update;
    }
    return std::ranges::max(busy);
  }

  /// Tries every split, if there are few enough. `improve` misses the splits that need two moves at
  /// once.
  std::vector<int> best_of_all(std::vector<int> sizes) const {
    const auto layers = static_cast<int>(layers_->size());
    const auto parts = static_cast<int>(sizes.size());
    double splits = 1;
    for (int i = 1; i < parts; ++i) splits *= static_cast<double>(layers - i) / i;
    if (splits > static_cast<double>(trial_budget())) return sizes;

    auto best = rate(simulate(sizes));
    std::vector<uint8_t> cut_after(layers - 1);
    std::fill_n(cut_after.begin(), parts - 1, 1);
    for (bool more = true; more; more = std::ranges::prev_permutation(cut_after).found) {
      std::vector<int> split{1};
      for (const uint8_t cut : cut_after) ++(cut != 0 ? split.emplace_back() : split.back());
      if (best.first == 0 && least_duration(split) >= best.second) continue;
      // Within rounding, the earlier choice stays.
      if (const auto rating = rate(simulate(split));
          rating < std::pair(best.first, best.second * (1 - 1e-9))) {
        best = rating;
        sizes = std::move(split);
      }
    }
    return sizes;
  }

  /// Moves one layer's worth from any partition to any other, for as long as that helps.
  std::vector<int> improve(std::vector<int> sizes) const {
    int64_t trials = trial_budget();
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
  pipeline::LinkCosts links_;
  Schedule schedule_;
  int microbatches_;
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
    return std::isfinite(cost.time() + cost.update + cost.tied_update) &&
           std::min({cost.forward, cost.input_gradient, cost.weight_gradient, cost.update,
                     cost.tied_update}) >= 0 &&
           std::ranges::all_of(cost.deliveries, [](const Cost::Delivery& delivery) {
             return std::isfinite(delivery.time) && delivery.time >= 0;
           });
  };
  for (const Cost& cost : layers) {
    if (cost.tied_to >= std::ssize(layers)) {
      throw InputError("split: a cost is tied to layer {}, of {}", cost.tied_to, layers.size());
    }
    for (const auto& [to, time, bytes] : cost.deliveries) {
      if (to < 0 || to >= std::ssize(layers)) {
        throw InputError("split: a cost has a delivery to layer {}, of {}", to, layers.size());
      }
    }
  }
  if (!std::ranges::all_of(layers, usable) ||
      !std::ranges::all_of(stages, [](const Capacity& stage) {
        return stage.speed > 0 && stage.link.bandwidth > 0;
      })) {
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

/// The name of the built-in schedule that has the same actions, or else "custom".
std::string name_of(const Schedule& schedule, int stages, int microbatches) {
  for (const auto& [name, scheduler] : schedules::all()) {
    if (scheduler(stages, microbatches).actions == schedule.actions) return name;
  }
  return "custom";
}

/// Breadth-first buys its tolerance of slow links with the memory of every microbatch, so it is
/// tried only where the planner knows both.
std::vector<schedules::Named> schedules_to_try(const std::vector<Cost>& layers,
                                               const std::vector<Capacity>& stages) {
  std::vector<schedules::Named> choices = schedules::all();
  const bool knows_activations =
      std::ranges::any_of(layers, [](const Cost& cost) { return cost.activation_bytes > 0; });
  if (pipeline::LinkCosts(layers, stages).are_free() || !knows_activations) {
    std::erase_if(choices, [](const auto& choice) { return choice.name == "breadth-first"; });
  }
  return choices;
}

}  // namespace

Plan make_plan(const std::vector<Cost>& layers, const std::vector<Capacity>& stages,
               const PlanOptions& options) {
  check(layers, stages, options);
  const auto stage_count = static_cast<int>(stages.size());
  std::vector<schedules::Named> choices = schedules_to_try(layers, stages);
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
                                options);
      const size_t partitions = candidate.placement().size();
      if (!options.balance.empty() && options.balance.size() != partitions) {
        throw InputError("split: the balance has {} entries, but {} on {} stages has {} partitions",
                         options.balance.size(), name, stage_count, partitions);
      }
      if (partitions > layers.size()) {
        throw InputError(
            "split: {} layers cannot fill {} partitions, which {} puts on {} stages; use fewer "
            "stages, or 1f1b",
            layers.size(), partitions, name, stage_count);
      }
      std::vector<int> sizes = options.balance.empty() ? candidate.choose_cuts() : options.balance;
      Timeline timeline = candidate.simulate(sizes);
      if (const auto rating = candidate.rate(timeline); !best || rating < to_beat) {
        // Later schedules send more messages, which estimated costs do not charge for, so they must
        // be 1% faster to win.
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
