#include <array>
#include <cmath>
#include <numbers>
#include <set>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/philox.hpp"

namespace troupe::test {
namespace {

constexpr uint64_t seed = 0xFEDCBA9876543210;
constexpr int64_t samples = 200'000;

/// Five standard errors of the mean of `samples` values.
double margin(double deviation) { return 5 * deviation / std::sqrt(samples); }

/// Uniform number `i` of a draw under `seed`, as philox.hpp defines it.
double uniform_number(uint64_t call, int64_t i) {
  return to_uniform(philox(seed, call, i / 4)[i % 4]);
}

class Random : public testing::Test {
 protected:
  Random() { manual_seed(seed); }
};

// The known answers that the algorithm's authors publish with their library, Random123.
TEST_F(Random, PhiloxGivesTheKnownAnswers) {
  using Words = std::array<uint32_t, 4>;
  EXPECT_EQ(philox(0, 0, 0), (Words{0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8}));
  EXPECT_EQ(philox(UINT64_MAX, UINT64_MAX, UINT64_MAX),
            (Words{0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD}));
  EXPECT_EQ(philox(0x299F31D0A4093822, 0x0370734413198A2E, 0x85A308D3243F6A88),
            (Words{0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1}));
}

TEST_F(Random, DrawsFollowTheirDefinition) {
  constexpr int64_t count = 2051;
  std::vector<double> uniform;
  std::vector<double> normal;
  for (int64_t i = 0; i < count; ++i) {
    uniform.push_back(uniform_number(0, i));
    normal.push_back(std::sqrt(-2 * std::log(1 - uniform_number(1, 2 * i))) *
                     std::cos(2 * std::numbers::pi * uniform_number(1, 2 * i + 1)));
  }
  EXPECT_TRUE(same_bits(rand({count}, DType::f64), tensor(uniform)));
  EXPECT_TRUE(close(randn({count}), tensor(normal), 1e-5, 2e-6));
}

TEST_F(Random, NumbersDoNotDependOnTheLayoutTheyFill) {
  const Tensor expected = randn({7, 37});
  manual_seed(seed);
  const Tensor column_major = empty({37, 7}).transpose();
  normal_(column_major, 0, 1);
  EXPECT_TRUE(same_bits(column_major, expected));
}

TEST_F(Random, KeyScopeLeavesTheOuterSequenceUndisturbed) {
  const Tensor first = rand({5});
  const Tensor second = rand({5});
  EXPECT_FALSE(equal(first, second));

  manual_seed(seed);
  EXPECT_TRUE(same_bits(rand({5}), first));
  {
    const UseRandomKey other(seed + 1);
    EXPECT_FALSE(equal(rand({5}), first));
    const UseRandomKey same(seed);
    EXPECT_TRUE(same_bits(rand({5}), first));
  }
  EXPECT_TRUE(same_bits(rand({5}), second));
}

TEST_F(Random, ThreadsDrawNumbersOfTheirOwnThatTheMainThreadsSeedFixes) {
  const auto drawn_under = [](uint64_t key) {
    manual_seed(key);
    Tensors drawn;
    for (int i = 0; i < 2; ++i) std::jthread([&] { drawn.push_back(rand({5})); }).join();
    return stack({drawn[0], drawn[1], rand({5})});
  };
  const Tensor drawn = drawn_under(0);
  EXPECT_FALSE(equal(drawn[0], drawn[1]) || equal(drawn[0], drawn[2]));
  EXPECT_FALSE(equal(drawn_under(1)[0], drawn[0]));
  EXPECT_TRUE(same_bits(drawn_under(0), drawn));
}

TEST_F(Random, KeysDependOnEveryPartAndOnTheirOrder) {
  const std::set keys{random_key({1, 2}), random_key({2, 1}), random_key({1, 2, 0}),
                      random_key({1, 3}), random_key(1, "a"), random_key(2, "a"),
                      random_key(1, "b")};
  EXPECT_EQ(keys.size(), 7);
}

// A change to the hash would change every seed's weights. This is XXH64 of no bytes.
TEST_F(Random, KeysAreTheSameInEveryBuild) {
  EXPECT_EQ(random_key(0, ""), 0xEF46DB3751D8E999);
  EXPECT_EQ(random_key({0x6867666564636261}), random_key(0, "abcdefgh"));
}

TEST_F(Random, UniformNumbersFillTheirRange) {
  const Tensor x = empty({samples});
  uniform_(x, -1, 5);
  EXPECT_NEAR(mean(x).item(), 2, margin(std::numbers::sqrt3));
  EXPECT_NEAR(var(x).item(), 3, margin(2.7));
  EXPECT_NEAR(min(x).item(), -0.9995, 0.0005);
  EXPECT_NEAR(max(x).item(), 4.9995, 0.0005);
}

TEST_F(Random, NormalNumbersHaveTheirMoments) {
  const Tensor x = empty({samples});
  normal_(x, 3, 2);
  const Tensor z = (x - 3) / 2;
  EXPECT_NEAR(mean(z).item(), 0, margin(1));
  EXPECT_NEAR(mean(pow(z, 2)).item(), 1, margin(std::sqrt(2)));
  EXPECT_NEAR(mean(pow(z, 3)).item(), 0, margin(std::sqrt(15)));
  EXPECT_NEAR(mean(pow(z, 4)).item(), 3, margin(std::sqrt(96)));
  EXPECT_NEAR(mean(z * randn({samples})).item(), 0, margin(1)) << "two draws are correlated";
}

TEST_F(Random, SixteenBitUniformNumbersNeverRoundUpToOne) {
  EXPECT_LT(max(rand({samples}, DType::f16)).item(), 1);
  EXPECT_LT(max(rand({samples}, DType::bf16)).item(), 1);
}

TEST_F(Random, IntegersAreEquallyLikely) {
  const Tensor shares = mean(one_hot(randint(-2, 3, {samples}) + 2, 5).to(DType::f32), 0);
  EXPECT_TRUE(close(shares, full({5}, 0.2), 0, margin(0.4)));
}

TEST_F(Random, IntegersOfAWideRangeVaryInTheirLowestBit) {
  const Tensor halves = randint(0, int64_t{1} << 40, {samples}).to(DType::f64) / 2;
  EXPECT_NEAR(mean(halves - floor(halves)).item(), 0.25, margin(0.25));
}

TEST_F(Random, DropoutZeroesItsShareAndScalesTheRestInBothDirections) {
  const Tensor x = ones({samples}).requires_grad_();
  const Tensor y = dropout(x, 0.75);
  EXPECT_TRUE(same_bits(y, where(y == 0, 0.0, 4.0)));
  EXPECT_NEAR(mean(y).item(), 1, margin(std::numbers::sqrt3));

  manual_seed(1);  // Backward must not depend on the thread's present key.
  sum(y).backward();
  EXPECT_TRUE(same_bits(x.grad(), y));
}

TEST_F(Random, DropoutDropsTheSameElementsInEveryType) {
  const Tensor expected = dropout(ones({101}), 0.5);
  for (const DType dtype : {DType::f16, DType::bf16, DType::f64}) {
    manual_seed(seed);
    EXPECT_TRUE(same_bits(dropout(ones({101}, dtype), 0.5), expected.to(dtype)));
  }
}

TEST_F(Random, DropoutKeepsAllOrNothingAtItsLimits) {
  const Tensor x = ones({101});
  EXPECT_TRUE(dropout(x, 0).is(x));
  EXPECT_TRUE(dropout(x, 0.5, false).is(x));
  EXPECT_TRUE(same_bits(dropout(x, 1), zeros({101})));
}

TEST_F(Random, ImpossibleSettingsAreRefused) {
  EXPECT_ERROR(dropout(ones({1}), 1.5), InputError, "dropout: 1.5 is not between 0 and 1");
  EXPECT_ERROR(dropout(ones({1}), std::nan("")), InputError, "is not between 0 and 1");
  EXPECT_ERROR(randint(3, 3, {1}), InputError, "randint: [3, 3) must hold from 1 to");
  EXPECT_ERROR(randint(INT64_MIN, INT64_MAX, {1}), InputError, "must hold from 1 to");
  EXPECT_ERROR(randn({1}, DType::i32), TypeError, "randn: i32 is not floating point");
}

}  // namespace
}  // namespace troupe::test
