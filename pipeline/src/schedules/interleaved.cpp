// Interleaved 1F1B (Narayanan et al., 2021): the model goes round the stages several times, so the
// pipeline fills and drains in shorter steps. A stage takes as many microbatches as there are
// stages through one of its partitions, and then turns to its next. Here capitals are a stage's
// first partition, and small letters its second.
//
//   stage 0   F0 F1 f0 f1 F2 b0 F3 b1 f2 B0 f3 B1 .. b2 .. b3 B2 B3
//   stage 1   .. F0 F1 f0 b0 f1 b1 F2 B0 F3 B1 f2 b2 f3 b3 B2 B3

#include "schedules/builder.hpp"

namespace troupe::schedules {

Scheduler interleaved(int chunks) {
  if (chunks < 1) throw InputError("interleaved: {} chunks; use at least 1", chunks);
  return [chunks](int stages, int microbatches) {
    Builder schedule(stages, microbatches, round_robin(stages, chunks));
    const int turns = (microbatches + stages - 1) / stages * stages * chunks;
    for (int stage = 0; stage < stages; ++stage) {
      const auto chunk = [&](int turn) { return turn / stages % chunks; };
      const int ahead = 2 * (stages - 1 - stage) + (chunks - 1) * stages;
      for (int turn = 0; turn < turns + ahead; ++turn) {
        schedule.forward(chunk(turn) * stages + stage);
        if (turn >= ahead) schedule.backward((chunks - 1 - chunk(turn - ahead)) * stages + stage);
      }
    }
    return std::move(schedule).finish();
  };
}

}  // namespace troupe::schedules
