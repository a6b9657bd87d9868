#include "profile/profiler.hpp"

#include "support/devices.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

TEST(CudaProfiler, WorkEndsWhenTheGpuIsDoneAndNotWhenTheHostIs) {
  REQUIRE_CUDA(1);
  pipeline::Profiler profiler({}, cuda());
  double still_busy = 0;
  for (int64_t size = 256; still_busy == 0; size *= 2) {
    const Tensor x = ones({size, size}, cuda());
    Event done;
    profiler.time({}, [&] {
      matmul(x, x);
      done = current_stream(cuda())->record();
    });
    if (const double now = pipeline::clock_time(); !done.is_complete()) still_busy = now;
  }
  const StageProfile profile = profiler.take_profile({});
  EXPECT_GT(profile.activities.back().end, still_busy);
  EXPECT_LT(profile.end, pipeline::clock_time());
  EXPECT_GT(profile.busy, 0);
}

TEST(Profiler, TransferBeginsWhenTheWorkThatItComesFromHasEnded) {
  using enum Activity::Kind;
  std::vector<StageProfile> stages(2);
  stages[0].activities = {
      {forward, 1, 5},
      {.kind = forward, .begin = 5, .end = 9, .microbatch = 1},
      {.kind = gradients, .begin = 3, .end = 12, .from_stage = 1, .from_partition = 1}};
  stages[1].activities = {{.kind = activations, .begin = 2, .end = 6, .partition = 1},
                          {.kind = input_gradient, .begin = 8, .end = 11, .partition = 1}};
  pipeline::remove_waits_from_transfers(stages, [](int, int) { return false; });
  EXPECT_EQ(stages[1].activities[0].begin, 5);
  EXPECT_EQ(stages[0].activities[2].begin, 11);
}

TEST(Profiler, TransferOverACommunicatorBeginsWhenItsTurnHasCome) {
  using enum Activity::Kind;
  for (const bool is_linked : {false, true}) {
    std::vector<StageProfile> stages(2);
    stages[0].activities = {{.kind = gradients, .begin = 3, .end = 12, .from_stage = 1}};
    stages[1].activities = {{.kind = activations, .begin = 10, .end = 11}};
    pipeline::remove_waits_from_transfers(stages, [&](int, int) { return is_linked; });
    EXPECT_EQ(stages[0].activities[0].begin, is_linked ? 11 : 3);
    EXPECT_EQ(stages[1].activities[0].begin, 10);
  }
}

}  // namespace
}  // namespace troupe::test
