// GPipe (Huang et al., 2019): every forward pass, and then every backward pass. It keeps the
// activations of all the microbatches at once.
//
//   stage 0   F0 F1 F2 F3 .. .. .. .. B0 B1 B2 B3
//   stage 1   .. F0 F1 F2 F3 .. .. B0 B1 B2 B3
//   stage 2   .. .. F0 F1 F2 F3 B0 B1 B2 B3

#include "schedules/builder.hpp"

namespace troupe::schedules {

Schedule gpipe(int stages, int microbatches) {
  Builder schedule(stages, microbatches);
  for (int stage = 0; stage < stages; ++stage) {
    for (int i = 0; i < microbatches; ++i) schedule.forward(stage);
    for (int i = 0; i < microbatches; ++i) schedule.backward(stage);
  }
  return std::move(schedule).finish();
}

}  // namespace troupe::schedules
