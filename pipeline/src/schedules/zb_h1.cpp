// ZB-H1 (Qi et al., "Zero Bubble Pipeline Parallelism", 2024): 1F1B in which stage i puts off each
// weight gradient by i microbatches. Input gradients then flow back sooner, and the weight
// gradients fill the end of the step. It idles a third as long as 1F1B, at the same peak memory.
//
//   stage 0   F0 F1 F2 .. .. I0 W0 F3 I1 W1 I2 W2 I3 W3
//   stage 1   .. F0 F1 .. I0 F2 I1 W0 F3 I2 W1 I3 W2 W3
//   stage 2   .. .. F0 I0 F1 I1 F2 I2 W0 F3 I3 W1 W2 W3

#include "schedules/builder.hpp"

namespace troupe::schedules {

Schedule zb_h1(int stages, int microbatches) {
  Builder schedule(stages, microbatches);
  for (int stage = 0; stage < stages; ++stage) {
    for (int ahead = stage + 1; ahead < stages; ++ahead) schedule.forward(stage);
    for (int i = 0; i < microbatches + stage; ++i) {
      schedule.forward(stage);
      schedule.input_gradient(stage);
      if (i >= stage) schedule.weight_gradient(stage);
    }
  }
  return std::move(schedule).finish();
}

}  // namespace troupe::schedules
