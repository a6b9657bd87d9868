#include "troupe/pipeline/simulate.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include <fmt/ranges.h>

namespace troupe {
namespace {

using Kind = Action::Kind;

double duration_of(Kind kind, const Cost& cost) {
  if (kind == Kind::forward) return cost.forward;
  return (kind == Kind::weight_gradient ? 0 : cost.input_gradient) +
         (kind == Kind::input_gradient ? 0 : cost.weight_gradient);
}

class Simulation {
 public:
  Simulation(const Schedule& schedule, const std::vector<Cost>& costs, Recompute recompute,
             const std::vector<Hop>& hops)
      : schedule_(&schedule),
        costs_(&costs),
        recompute_(recompute),
        hops_(&hops),
        ends_(costs.size()),
        held_(schedule.actions.size()),
        link_free_(schedule.actions.size()) {
    timeline_.stages.resize(schedule.actions.size());
    for (const std::vector<Action>& actions : schedule.actions) {
      for (const Action& action : actions)
        last_microbatch_ = std::max(last_microbatch_, action.microbatch);
    }
    for (size_t i = 0; i < costs.size(); ++i) {
      held_.at(schedule.placement[i]) += costs[i].state_bytes;
      Timeline::Stage& stage = timeline_.stages[schedule.placement[i]];
      stage.busy = stage.update += costs[i].update;
    }
  }

  Timeline run() && {
    std::vector<int> awake(timeline_.stages.size());
    std::iota(awake.begin(), awake.end(), 0);
    while (!awake.empty()) {
      const int stage = awake.back();
      awake.pop_back();
      while (const Action* action = next(stage)) {
        const std::optional<double> arrival = input_time(*action);
        if (!arrival) break;
        perform(stage, *action, *arrival);
        const int consumer = action->partition + (action->kind == Kind::forward ? 1 : -1);
        if (action->kind != Kind::weight_gradient && exists(consumer)) {
          awake.push_back(schedule_->placement[consumer]);
        }
      }
    }
    report_deadlock();
    return std::move(timeline_);
  }

 private:
  /// When each microbatch from a partition reaches the next, in each direction.
  struct Ends {
    std::vector<double> forward, backward;
  };

  bool exists(int partition) const { return partition >= 0 && partition < std::ssize(ends_); }

  const Action* next(int stage) const {
    const std::vector<Action>& actions = schedule_->actions[stage];
    const size_t done = timeline_.stages[stage].spans.size();
    return done < actions.size() ? &actions[done] : nullptr;
  }

  /// What `action` needs from another partition, if anything.
  std::optional<Action> source(const Action& action) const {
    const bool forward = action.kind == Kind::forward;
    const int partition = action.partition + (forward ? -1 : 1);
    if (action.kind == Kind::weight_gradient || !exists(partition)) return std::nullopt;
    return Action{forward ? Kind::forward : Kind::input_gradient, partition, action.microbatch};
  }

  /// Nothing if the input has not been computed yet.
  std::optional<double> input_time(const Action& action) const {
    const std::optional<Action> from = source(action);
    if (!from) return 0;
    const Ends& ends = ends_[from->partition];
    const std::vector<double>& times = from->kind == Kind::forward ? ends.forward : ends.backward;
    if (action.microbatch >= std::ssize(times)) return std::nullopt;
    return times[action.microbatch];
  }

  /// When a result that `partition` has at time `end` reaches its neighbour `next`.
  double deliver(int partition, int next, double end) {
    const int stage = schedule_->placement[partition];
    if (!exists(next) || schedule_->placement[next] == stage) return end;
    const Hop& hop = hops_->at(std::min(partition, next));
    link_free_[stage] = std::max(link_free_[stage], end) + hop.sending;
    return link_free_[stage] + hop.latency;
  }

  void perform(int index, const Action& action, double arrival) {
    Timeline::Stage& stage = timeline_.stages[index];
    const Cost& cost = costs_->at(action.partition);
    const bool is_forward = action.kind == Kind::forward;
    const bool starts_backward = !is_forward && action.kind != Kind::weight_gradient;
    const bool repeats = recomputes(recompute_, action.microbatch, last_microbatch_ + 1);

    const double begin =
        std::max(arrival, stage.spans.empty() ? stage.update : stage.spans.back().end);
    const double end =
        begin + duration_of(action.kind, cost) + (starts_backward && repeats ? cost.forward : 0);
    stage.spans.push_back({action, begin, end});
    stage.busy += end - begin;
    timeline_.duration = std::max(timeline_.duration, end);
    const int own = action.partition;
    if (is_forward) ends_[own].forward.push_back(deliver(own, own + 1, end));
    if (starts_backward) ends_[own].backward.push_back(deliver(own, own - 1, end));

    if (repeats ? starts_backward : is_forward) held_[index] += cost.activation_bytes;
    stage.peak_bytes = std::max(stage.peak_bytes, held_[index]);
    if (!is_forward && action.kind != Kind::input_gradient) held_[index] -= cost.activation_bytes;
  }

  void report_deadlock() const {
    std::vector<std::string> waits;
    for (int stage = 0; stage < std::ssize(timeline_.stages); ++stage) {
      if (const Action* action = next(stage)) {
        waits.push_back(fmt::format("stage {} cannot start the {} without the {}", stage, *action,
                                    source(*action).value_or(*action)));
      }
    }
    if (!waits.empty()) throw InputError("the schedule deadlocks: {}", fmt::join(waits, "; "));
  }

  const Schedule* schedule_;
  const std::vector<Cost>* costs_;
  Recompute recompute_;
  const std::vector<Hop>* hops_;
  int last_microbatch_ = 0;
  std::vector<Ends> ends_;
  std::vector<int64_t> held_;      // Bytes, by stage.
  std::vector<double> link_free_;  // When each stage will have sent all its results so far.
  Timeline timeline_;
};

}  // namespace

double Timeline::idle_share() const {
  double busy = 0;
  for (const Stage& stage : stages) busy += stage.busy;
  return duration > 0 ? std::max(0.0, 1 - busy / (duration * static_cast<double>(stages.size())))
                      : 0;
}

Timeline simulate(const Schedule& schedule, const std::vector<Cost>& costs, Recompute recompute,
                  double transfer) {
  return simulate(schedule, costs, recompute, std::vector(costs.size(), Hop{transfer}));
}

Timeline simulate(const Schedule& schedule, const std::vector<Cost>& costs, Recompute recompute,
                  const std::vector<Hop>& hops) {
  if (costs.size() != schedule.placement.size()) {
    throw InputError("simulate: {} costs for {} partitions", costs.size(),
                     schedule.placement.size());
  }
  return Simulation(schedule, costs, recompute, hops).run();
}

std::string draw(const Timeline& timeline, int width) {
  const auto column = [&](double time) {
    return timeline.duration > 0 ? std::lround(time / timeline.duration * width) : 0;
  };
  const size_t digits = fmt::formatted_size("{}", timeline.stages.size() - 1);
  std::string picture;
  for (size_t index = 0; const Timeline::Stage& stage : timeline.stages) {
    std::string line(column(stage.update), 'U');
    line.resize(width, '.');
    for (const auto& [action, begin, end] : stage.spans) {
      const char letter = std::string_view("FBIW").at(static_cast<size_t>(action.kind));
      const auto length = static_cast<size_t>(column(end) - column(begin));
      std::string label = fmt::format("{}{}", letter, action.microbatch);
      if (label.size() > length) label.resize(1);
      label.resize(length, '_');
      line.replace(column(begin), length, label);
    }
    picture += fmt::format("stage {:>{}}  {}\n", index++, digits, line);
  }
  return picture;
}

}  // namespace troupe
