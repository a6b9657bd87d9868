// ZB-V (Qi et al., "Pipeline Parallelism with Controllable Memory", 2024): the model goes down the
// stages and back up, so the first stage has both ends of the model. With equal costs no stage ever
// waits between its first action and its last, at 1F1B's peak memory. Here capital letters are a
// stage's partition on the way down, and small letters its partition on the way up.
//
//   stage 0   F0 F1 F2 f0 i0 w0 f1 i1 w1 F3 I0 W0 f2 i2 w2 I1 W1 f3 i3 w3 I2 W2 I3 W3
//   stage 1   .. F0 f0 F1 f1 i0 w0 F2 I0 W0 f2 i1 w1 F3 I1 W1 f3 i2 w2 I2 i3 I3 W2 w3 W3

#include "schedules/builder.hpp"

namespace troupe::schedules {

Schedule zb_v(int stages, int microbatches) {
  std::vector<int> placement = round_robin(stages, 1);
  for (int stage = stages - 1; stage >= 0; --stage) placement.push_back(stage);
  Builder schedule(stages, microbatches, std::move(placement));
  const int rounds = std::max(microbatches, 2 * stages - 1);
  const auto both_gradients = [&](int partition) {
    schedule.input_gradient(partition);
    schedule.weight_gradient(partition);
  };

  for (int down = 0; down < stages; ++down) {
    const int up = 2 * stages - 1 - down;
    // The warm-up: until the first microbatch has come back up, and then until its gradient is on
    // its way.
    for (int i = down; i < up; ++i) schedule.forward(down);
    for (int i = 0; i < down; ++i) {
      schedule.forward(up);
      schedule.forward(down);
    }
    for (int i = down; i < stages; ++i) {
      schedule.forward(up);
      both_gradients(up);
    }
    // The steady state.
    for (int i = stages; i < rounds; ++i) {
      schedule.forward(down);
      both_gradients(down);
      schedule.forward(up);
      both_gradients(up);
    }
    // The cool-down: input gradients go first, since other stages wait for them, and weight
    // gradients fill the remaining time.
    for (int i = 0; i < down; ++i) {
      schedule.input_gradient(down);
      schedule.input_gradient(up);
    }
    for (int i = down; i < stages; ++i) both_gradients(down);
    for (int i = 0; i < down; ++i) {
      schedule.weight_gradient(up);
      schedule.weight_gradient(down);
    }
  }
  return std::move(schedule).finish();
}

}  // namespace troupe::schedules
