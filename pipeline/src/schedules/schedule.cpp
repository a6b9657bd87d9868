#include "troupe/pipeline/schedule.hpp"

#include <algorithm>
#include <array>

#include "troupe/pipeline/simulate.hpp"

namespace troupe {
namespace {

using Kind = Action::Kind;

/// How many microbatches one partition has finished in each of its three parts: forward, input
/// gradient and weight gradient.
class Progress {
 public:
  void advance(const Action& action) {
    if (action.kind == Kind::forward) take(action, forward_);
    if (action.kind == Kind::backward || action.kind == Kind::input_gradient) {
      take(action, input_gradient_, {Kind::forward, forward_.done});
    }
    if (action.kind == Kind::backward || action.kind == Kind::weight_gradient) {
      take(action, weight_gradient_, {Kind::input_gradient, input_gradient_.done});
    }
  }

  void expect_finished(int partition, int microbatches) const {
    for (const Part& part : {forward_, input_gradient_, weight_gradient_}) {
      if (part.done < microbatches) {
        throw InputError("the schedule lacks the {}", Action{part.kind, partition, part.done});
      }
    }
  }

 private:
  struct Part {
    Kind kind = Kind::forward;
    int done = 0;
  };

  static void take(const Action& action, Part& part, Part before = {Kind::forward, INT32_MAX}) {
    if (action.microbatch < part.done) throw InputError("the schedule repeats the {}", action);
    const Part missing = action.microbatch > part.done ? part : before;
    if (action.microbatch > part.done || action.microbatch >= before.done) {
      throw InputError("the schedule lacks the {} before the {}",
                       Action{missing.kind, action.partition, missing.done}, action);
    }
    ++part.done;
  }

  Part forward_{Kind::forward};
  Part input_gradient_{Kind::input_gradient};
  Part weight_gradient_{Kind::weight_gradient};
};

}  // namespace

std::string to_string(const Action& action) {
  constexpr std::array kinds{"forward", "backward", "input gradient", "weight gradient"};
  return fmt::format("{} of microbatch {} on partition {}",
                     kinds.at(static_cast<size_t>(action.kind)), action.microbatch,
                     action.partition);
}

void validate(const Schedule& schedule, int stages, int microbatches) {
  const auto& [placement, actions] = schedule;
  if (std::ssize(actions) != stages) {
    throw InputError("the schedule has lists for {} stages, not {}", actions.size(), stages);
  }
  for (const int stage : placement) {
    if (stage < 0 || stage >= stages) {
      throw InputError("the schedule places a partition on stage {}, of {}", stage, stages);
    }
  }

  std::vector<Progress> progress(placement.size());
  for (int stage = 0; stage < stages; ++stage) {
    if (std::ranges::find(placement, stage) == placement.end()) {
      throw InputError("the schedule gives stage {} no partition", stage);
    }
    for (const Action& action : actions[stage]) {
      if (action.partition < 0 || action.partition >= std::ssize(placement) ||
          placement[action.partition] != stage || action.microbatch < 0 ||
          action.microbatch >= microbatches) {
        throw InputError("the schedule gives stage {} the {}, but it has no such work", stage,
                         action);
      }
      progress[action.partition].advance(action);
    }
  }
  for (int i = 0; const Progress& partition : progress)
    partition.expect_finished(i++, microbatches);
  simulate(schedule, std::vector<Cost>(placement.size()));
}

const std::vector<schedules::Named>& schedules::all() {
  static const std::vector<Named> named{{"1f1b", one_f_one_b},
                                        {"gpipe", gpipe},
                                        {"zb-h1", zb_h1},
                                        {"interleaved", interleaved()},
                                        {"zb-v", zb_v},
                                        {"zb-interleaved", zb_interleaved()},
                                        {"breadth-first", breadth_first()}};
  return named;
}

const Scheduler& schedules::find(std::string_view name) {
  const auto found = std::ranges::find(all(), name, &Named::name);
  if (found == all().end()) throw InputError("there is no schedule '{}'", name);
  return found->scheduler;
}

}  // namespace troupe
