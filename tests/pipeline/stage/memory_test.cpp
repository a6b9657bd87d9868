#include <fstream>

#include <unistd.h>

#include "harness/harness.hpp"
#include "models.hpp"

namespace troupe::test {
namespace {

/// The highest peak among two stage processes, for microbatches of one size.
int64_t peak_bytes(const Scheduler& schedule, int microbatches) {
  Cluster cluster({.stages = 2});
  PipeOptions options = plain_options(microbatches);
  options.schedule = schedule;
  options.recovery.backup_bytes = 0;  // A backup on its way would count too.
  // Narrow at every cut, so that what happens to be on its way weighs little beside the
  // activations.
  const auto partitions = static_cast<int>(schedule(2, 1).placement.size());
  options.balance.assign(partitions, 8 / partitions);
  Pipe pipe(cluster, {"net", Net::mlp({1, 128, 1, 128, 1, 128, 1, 128, 1})}, options);
  const Tensor x = randn({microbatches, 128, 1});
  pipe.train_step(x, x);
  return std::ranges::max(pipe.memory(), {}, &MemoryStats::peak).peak;
}

TEST(PipeMemory, ActivationsDoNotGrowFromEightToEightyMicrobatches) {
  constexpr int64_t activation = 128 * 128 * 4;
  // The batch itself has 72 more inputs and targets. Together that is about one activation.
  constexpr int64_t allowance = 72 * 2 * 128 * 4 + activation / 8;
  for (const char* name : {"1f1b", "interleaved", "zb-h1", "zb-v", "zb-interleaved"}) {
    const int64_t few = peak_bytes(schedules::find(name), 8);
    const int64_t many = peak_bytes(schedules::find(name), 80);
    fmt::print("{}: {} bytes for 8, {} for 80\n", name, few, many);
    EXPECT_LE(many, few + allowance) << name;
  }
  EXPECT_GT(peak_bytes(schedules::gpipe, 80), peak_bytes(schedules::gpipe, 8) + 72 * activation);
}

TEST(PipeMemory, GoesBackToTheSystemWhenThePipeEnds) {
  Cluster cluster = threads_for(1);
  const auto held = [] { return memory_stats().in_use + memory_stats().cached; };
  const int64_t before = held();
  Pipe(cluster, {"net", Net::mlp({1, 1024, 1024, 1})}, plain_options())
      .train_step(ones({1, 1}), ones({1, 1}));
  EXPECT_TRUE(eventually([&] { return held() < before + (1 << 20); }));
}

int64_t resident_bytes() {
  int64_t total_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
  return resident_pages * ::getpagesize();
}

TEST(PipeMemory, StaysFlatForTenThousandSteps) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "AddressSanitizer holds on to freed memory, and finds leaks itself";
#endif
  Cluster cluster = threads_for(2);
  Net net = Net::mlp({2, 2, 2});
  net.units[1].follows = 0;
  Pipe pipe(cluster, {"net", net}, {.microbatches = 2, .loss = "mse"});
  const Tensor x = randn({2, 2});
  const auto train_until = [&](int64_t step) {
    while (pipe.steps() < step) pipe.train_step(x, x);
    return std::pair(pipe.memory()[0].in_use, resident_bytes());
  };
  const auto [tensors_before, resident_before] = train_until(1000);
  const auto [tensors_after, resident_after] = train_until(10'000);
  EXPECT_LE(tensors_after, tensors_before + 1024);
  EXPECT_LE(resident_after, resident_before + 9000 * 64) << "a leak of 64 bytes a step would show";
}

}  // namespace
}  // namespace troupe::test
