// 1F1B (Narayanan et al., 2021): once the pipeline is full, one forward and one backward in turn.
// It idles as long as GPipe, but stage i of n keeps the activations of at most n - i microbatches.
//
//   stage 0   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
//   stage 1   .. F0 F1 .. B0 F2 B1 F3 B2 .. B3
//   stage 2   .. .. F0 B0 F1 B1 F2 B2 F3 B3

#include "schedules/builder.hpp"

namespace troupe::schedules {

Schedule one_f_one_b(int stages, int microbatches) {
  Builder schedule(stages, microbatches);
  for (int stage = 0; stage < stages; ++stage) {
    for (int ahead = stage + 1; ahead < stages; ++ahead) schedule.forward(stage);
    for (int i = 0; i < microbatches; ++i) {
      schedule.forward(stage);
      schedule.backward(stage);
    }
  }
  return std::move(schedule).finish();
}

}  // namespace troupe::schedules
