#include <algorithm>
#include <random>

#include <gtest/gtest.h>

#include "cpu/pool.hpp"

namespace troupe::test {
namespace {

TEST(PoolPages, ServeOtherSizesAndMergeAgain) {
  cpu::Pool pool;
  const std::byte* whole = pool.allocate(6 << 20)->data();
  {
    const auto first = pool.allocate(2 << 20);
    const auto second = pool.allocate(2 << 20);
    EXPECT_EQ(first->data(), whole);
    EXPECT_EQ(second->data(), whole + (2 << 20));
  }
  EXPECT_EQ(pool.allocate(6 << 20)->data(), whole);
  EXPECT_EQ(pool.stats().cached, 6 << 20);
}

TEST(PoolPages, StayNearThePeakAndApartWhateverTheSizes) {
  cpu::Pool pool;
  std::mt19937 random(1);
  std::vector<std::shared_ptr<Storage>> live(16);
  for (int turn = 0; turn < 500; ++turn) {
    const auto block = pool.allocate(static_cast<int64_t>(random() % (1 << 24) >> random() % 10));
    ASSERT_TRUE(std::ranges::none_of(live, [&](const auto& other) {
      return other && other->data() < block->data() + block->bytes() &&
             block->data() < other->data() + other->bytes();
    }));
    live[random() % live.size()] = block;
    const MemoryStats stats = pool.stats();
    ASSERT_LE(stats.in_use + stats.cached, stats.peak + (16 << 20)) << "in turn " << turn;
  }
}

TEST(PoolPages, OfAHugeBlockGoBackAtOnce) {
  cpu::Pool pool;
  pool.allocate(256 << 20);
  EXPECT_EQ(pool.stats().cached, 0);
}

}  // namespace
}  // namespace troupe::test
