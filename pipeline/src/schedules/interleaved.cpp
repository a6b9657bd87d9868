// Interleaved 1F1B (Narayanan et al., 2021): the model goes round the stages several times, so the
// pipeline fills and drains in shorter steps. A stage takes as many microbatches as there are
// stages through one of its partitions, and then turns to its next partition. Here capital letters
// are a stage's first partition, and small letters its second.
//
//   stage 0   F0 F1 f0 f1 F2 b0 F3 b1 f2 B0 f3 B1 .. b2 .. b3 B2 B3
//   stage 1   .. F0 F1 f0 b0 f1 b1 F2 B0 F3 B1 f2 b2 f3 b3 B2 B3
//
// Its zero-bubble form splits each backward pass, and as in ZB-H1, stage i puts off each weight
// gradient by i turns. Where layers are few and unequal, it can often be cut more evenly than ZB-V,
// whose last stage has a single run of layers.
//
//   stage 0   F0 F1 f0 f1 F2 i0 w0 F3 i1 w1 f2 I0 W0 f3 I1 W1 i2 w2 .. i3 w3 I2 W2 I3 W3
//   stage 1   .. F0 F1 f0 i0 f1 i1 w0 F2 I0 w1 F3 I1 W0 f2 i2 W1 f3 i3 w2 I2 w3 I3 W2 W3

#include "schedules/builder.hpp"

namespace troupe::schedules {
namespace {

Scheduler interleave(int chunks, bool split) {
  if (chunks < 1) throw InputError("interleaved: {} chunks; use at least 1", chunks);
  return [=](int stages, int microbatches) {
    Builder schedule(stages, microbatches, round_robin(stages, chunks));
    const int turns = (microbatches + stages - 1) / stages * stages * chunks;
    for (int stage = 0; stage < stages; ++stage) {
      const auto there = [&](int turn) { return turn / stages % chunks * stages + stage; };
      const auto back = [&](int turn) {
        return (chunks - 1 - turn / stages % chunks) * stages + stage;
      };
      const int ahead = 2 * (stages - 1 - stage) + (chunks - 1) * stages;
      for (int turn = -ahead; turn < turns + stage; ++turn) {
        schedule.forward(there(turn + ahead));
        if (!split && turn >= 0) schedule.backward(back(turn));
        if (split && turn >= 0) schedule.input_gradient(back(turn));
        if (split && turn >= stage) schedule.weight_gradient(back(turn - stage));
      }
    }
    return std::move(schedule).finish();
  };
}

}  // namespace

Scheduler interleaved(int chunks) { return interleave(chunks, false); }

Scheduler zb_interleaved(int chunks) { return interleave(chunks, true); }

}  // namespace troupe::schedules
