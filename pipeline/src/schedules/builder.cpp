#include "schedules/builder.hpp"

namespace troupe::schedules {

Builder::Builder(int stages, int microbatches, std::vector<int> placement)
    : microbatches_(microbatches),
      schedule_{std::move(placement)},
      next_(schedule_.placement.size()) {
  if (stages < 1 || microbatches < 1) {
    throw InputError("a schedule needs a stage and a microbatch, not {} and {}", stages,
                     microbatches);
  }
  schedule_.actions.resize(stages);
}

Builder::Builder(int stages, int microbatches)
    : Builder(stages, microbatches, round_robin(stages, 1)) {}

void Builder::add(Action::Kind kind, int partition) {
  const int microbatch = next_[partition][static_cast<size_t>(kind)]++;
  if (microbatch < microbatches_) {
    schedule_.actions[schedule_.placement[partition]].push_back({kind, partition, microbatch});
  }
}

std::vector<int> round_robin(int stages, int chunks) {
  std::vector<int> placement(std::max(stages * chunks, 0));
  for (int i = 0; int& stage : placement) stage = i++ % stages;
  return placement;
}

// Both schedules go in waves: microbatch m reaches the i-th partition on its way in wave m + i.

Schedule forward_only(const std::vector<int>& placement, int stages, int microbatches) {
  Builder schedule(stages, microbatches, placement);
  const auto partitions = static_cast<int>(placement.size());
  for (int wave = 0; wave < microbatches + partitions; ++wave) {
    for (int i = 0; i <= std::min(wave, partitions - 1); ++i) schedule.forward(i);
  }
  return std::move(schedule).finish();
}

Schedule backward_only(const std::vector<int>& placement, int stages, int microbatches) {
  Schedule schedule = forward_only({placement.rbegin(), placement.rend()}, stages, microbatches);
  schedule.placement = placement;
  for (std::vector<Action>& actions : schedule.actions) {
    for (Action& action : actions) {
      action.kind = Action::Kind::backward;
      action.partition = static_cast<int>(placement.size()) - 1 - action.partition;
    }
  }
  return schedule;
}

}  // namespace troupe::schedules
