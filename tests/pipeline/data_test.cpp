#include "troupe/pipeline/data.hpp"

#include <gmock/gmock.h>

#include "support/expect.hpp"
#include "troupe/pipeline/pipe.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

using testing::ElementsAre;

TEST(Loader, EachEpochIsANewPermutationThatTheSeedFixes) {
  for (const int64_t size : {1, 2, 17, 64, 1000}) {
    const TensorDataset dataset(arange(size), arange(size));
    const Loader loader(dataset, {.batch = size, .seed = 1});
    EXPECT_TRUE(std::ranges::is_permutation(loader.indices(3), arange(size).to_vector<int64_t>()));
    EXPECT_EQ(loader.indices(3), Loader(dataset, {.batch = size, .seed = 1}).indices(3));
    if (size < 17) continue;
    EXPECT_NE(loader.indices(3), loader.indices(4));
    EXPECT_NE(loader.indices(3), Loader(dataset, {.batch = size, .seed = 2}).indices(3));
  }
}

TEST(Loader, BatchesRunOnAcrossEpochs) {
  const TensorDataset dataset(arange(5), 10 * arange(5));
  const Loader loader(dataset, {.batch = 3, .shuffle = false});
  EXPECT_THAT(loader.batch(1).input.tensor().to_vector<int64_t>(), ElementsAre(3, 4, 0));
  EXPECT_THAT(loader.batch(1).target.tensor().to_vector<int64_t>(), ElementsAre(30, 40, 0));
  EXPECT_EQ(loader.steps_for(2), 4);
  EXPECT_ERROR(Loader(dataset, {.batch = 6}), InputError, "5 samples do not make a batch of 6");
}

TEST(WarmupCosine, RisesToThePeakAndEndsAtTheFloor) {
  const auto lr = warmup_cosine(1, 0.1, 4, 14);
  EXPECT_DOUBLE_EQ(lr(1), 0.25);
  EXPECT_DOUBLE_EQ(lr(4), 1);
  EXPECT_DOUBLE_EQ(lr(9), 0.55);
  EXPECT_DOUBLE_EQ(lr(14), 0.1);
}

}  // namespace
}  // namespace troupe::test
