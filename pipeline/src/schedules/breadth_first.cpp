// Breadth-first (Lamy-Poirier, 2023): GPipe on a model that goes round the stages several times. A
// stage takes every microbatch through one of its partitions before it turns to the next, so a
// result has most of a round to cross a slow link. Like GPipe, it keeps the activations of all the
// microbatches. Capital letters are a stage's first partition, and small letters its second.
//
//   stage 0   F0 F1 F2 F3 f0 f1 f2 f3 .. .. b0 b1 b2 b3 B0 B1 B2 B3
//   stage 1   .. F0 F1 F2 F3 f0 f1 f2 f3 b0 b1 b2 b3 B0 B1 B2 B3

#include <ranges>

#include "schedules/builder.hpp"

namespace troupe::schedules {

Scheduler breadth_first(int chunks) {
  if (chunks < 1) throw InputError("breadth-first: {} chunks; use at least 1", chunks);
  return [chunks](int stages, int microbatches) {
    Builder schedule(stages, microbatches, round_robin(stages, chunks));
    const auto partitions = std::views::iota(0, stages * chunks);
    for (const int partition : partitions) {
      for (int i = 0; i < microbatches; ++i) schedule.forward(partition);
    }
    for (const int partition : partitions | std::views::reverse) {
      for (int i = 0; i < microbatches; ++i) schedule.backward(partition);
    }
    return std::move(schedule).finish();
  };
}

}  // namespace troupe::schedules
