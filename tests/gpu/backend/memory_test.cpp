// The allocator and the transfers. On the emulator, memory that is reused too early fails a test
// whether or not its values show it.

#include <gtest/gtest.h>

#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/copy_wait.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

class CudaMemory : public testing::Test {
 protected:
  void SetUp() override {
    REQUIRE_CUDA(1);
    release_cached_memory(cuda());
  }
};

TEST_F(CudaMemory, FreedBlockGoesStraightBackToItsStream) {
  const std::byte* freed = ones({1000}, cuda()).raw_data();
  EXPECT_EQ(memory_stats(cuda()).cached, 4096);
  const Tensor first = ones({999}, cuda());
  EXPECT_EQ(first.raw_data(), freed);
  EXPECT_NE(ones({1000}, cuda()).raw_data(), freed);
}

TEST_F(CudaMemory, BlockThatAnotherStreamReadsIsReusedOnlyAfterThat) {
  const StreamPtr reader = new_stream(cuda());
  Tensor x = full({1 << 16}, 3, cuda());
  const std::byte* address = x.raw_data();
  wait_stream(reader, current_stream(cuda()));
  Tensor total;
  {
    const UseStream use(reader);
    total = zeros({}, cuda());
    for (int i = 0; i < 20; ++i) total += sum(x);
  }
  x = {};
  const Tensor next_owner = zeros({1 << 16}, cuda());
  reader->synchronize();
  EXPECT_EQ(total.item(), 60 << 16);
  EXPECT_TRUE(next_owner.raw_data() == address || empty({1 << 16}, cuda()).raw_data() == address)
      << "the block never came back";
}

TEST_F(CudaMemory, BlockThatIsAllocatedOnOneStreamMayBeFirstUsedOnAnother) {
  Tensor x = full({1 << 16}, 3, cuda());
  const Tensor total = sum(x);
  const std::byte* address = std::exchange(x, {}).raw_data();
  const Tensor reused = empty({1 << 16}, cuda());
  ASSERT_EQ(reused.raw_data(), address);
  {
    const UseStream use(new_stream(cuda()));
    EXPECT_EQ(sum(reused.copy_(1)).item(), 1 << 16);
  }
  EXPECT_EQ(total.item(), 3 << 16);
}

TEST_F(CudaMemory, SteadyWorkAsksForNoMoreAndLeavesNothingInUse) {
  const auto work = [] {
    const Tensor x = randn({1, 2, 9, 8}, cuda()).requires_grad_();
    sum(attention(layer_norm(x), x, x, {.dropout = 0.5})).backward();
  };
  const int64_t before = memory_stats(cuda()).in_use;
  work();
  const MemoryStats warm = memory_stats(cuda());
  work();
  EXPECT_EQ(memory_stats(cuda()).cached, warm.cached);
  EXPECT_EQ(memory_stats(cuda()).in_use, before);
  release_cached_memory(cuda());
  EXPECT_EQ(memory_stats(cuda()).cached, 0);
}

TEST_F(CudaMemory, CacheIsGivenUpBeforeMemoryRunsOut) {
  if (is_emulated()) ::setenv("TROUPE_EMULATED_MEMORY", "67108864", 1);
  const int64_t room = available_memory(cuda());
  for (const int64_t tenths : {6, 8, 7}) {
    EXPECT_NO_THROW(empty({room / 10 * tenths}, {DType::u8, cuda()})) << tenths;
  }
  ::unsetenv("TROUPE_EMULATED_MEMORY");
}

TEST_F(CudaMemory, RunningOutGivesTheSizeAndARemedyAndLeavesTheDeviceUsable) {
  const auto ask = [] { empty({int64_t{1} << 44}, {DType::u8, cuda()}); };
  EXPECT_ERROR(ask(), OutOfMemory, "cuda:0 has no room for 16777216.0 MiB");
  EXPECT_ERROR(ask(), OutOfMemory, "use smaller batches");
  EXPECT_ERROR(backend(cuda()).allocate(INT64_MAX), OutOfMemory, "no room");
  EXPECT_EQ(sum(ones({5}, cuda())).item(), 5);
}

TEST_F(CudaMemory, ViewsCrossTheBusInBothDirectionsAndConvertOnTheWay) {
  const Tensor x = randn({5, 6, 7});
  const Tensor there = zeros({7, 12, 5}, {DType::f64, cuda()});
  there.slice(1, 1, 12, 2).copy_(x.permute({2, 1, 0}));
  const Tensor back = zeros({5, 6, 14});
  back.slice(2, 0, 14, 2).copy_(there.slice(1, 1, 12, 2).permute({2, 1, 0}));
  EXPECT_TRUE(same_bits(back.slice(2, 0, 14, 2), x));
  EXPECT_EQ(sum(abs(there.slice(1, 0, 12, 2))).item() + sum(abs(back.slice(2, 1, 14, 2))).item(),
            0);
}

TEST_F(CudaMemory, HostTensorMayChangeAsSoonAsItsCopyIsIssued) {
  const Tensor x = empty({1000});
  Tensors copies(50);
  for (int i = 0; i < 50; ++i) copies[i] = x.copy_(i).to(cuda());
  for (int i = 0; i < 50; ++i) EXPECT_TRUE(same_bits(copies[i], x.copy_(i)));
}

TEST_F(CudaMemory, TensorOfSeveralChunksArrivesWhole) {
  const Tensor x = arange(5'000'001);
  EXPECT_TRUE(equal(x.to(cuda()).to(Device{}), x));
}

TEST_F(CudaMemory, ViewsCrossBetweenGpus) {
  REQUIRE_CUDA(2);
  const Tensor x = randn({6, 10}, cuda());
  EXPECT_TRUE(same_bits(x.to(cuda(1)), x));
  const Tensor view = x.slice(1, 1, 9, 3).transpose();
  const Tensor moved = view.to({DType::bf16, cuda(1)});
  EXPECT_EQ(moved.device(), cuda(1));
  EXPECT_TRUE(same_bits(moved, view.to(DType::bf16)));
  EXPECT_NE(backend(cuda(1)).info().uuid, backend(cuda()).info().uuid);
}

}  // namespace
}  // namespace troupe::test
