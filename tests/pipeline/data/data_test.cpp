#include "troupe/pipeline/data.hpp"

#include <future>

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

struct Listed : Dataset {
  explicit Listed(std::vector<Value> labels) : labels(std::move(labels)) {}
  int64_t size() const override { return std::ssize(labels); }
  Example get(int64_t index) const override { return {randn({2}), {labels.at(index)}}; }

  std::vector<Value> labels;
};

TEST(Dataset, NumbersAreCollectedIntoATensor) {
  const auto collected = [](std::vector<Value> labels) {
    return Listed(std::move(labels)).collect({0, 1, 2}).target;
  };
  EXPECT_TRUE(same_bits(collected({0, 1, 2}).tensor(), arange(3)));
  EXPECT_TRUE(same_bits(collected({7, 7, 7}).tensor(), full({3}, 7, DType::i64)));
  EXPECT_TRUE(same_bits(collected({0.5, 1, 2}).tensor(), tensor({0.5F, 1.F, 2.F})));
  EXPECT_TRUE(same_bits(collected({false, true, true}).tensor(), arange(3) > 0));
  EXPECT_EQ(collected({"cat", "cat", "cat"})[0].text(), "cat");
  EXPECT_ERROR(collected({"cat", "dog", "cat"}), TypeError, "override collect");
  EXPECT_ERROR(collected({Value(), 1, 2}), TypeError, "override collect");
  EXPECT_ERROR(collected({Value::whole(ones({})), Value::whole(zeros({})), Value::whole(ones({}))}),
               TypeError, "override collect");
}

TEST(Loader, RandomSamplesDifferFromStepToStepAndRepeatOnAnyThread) {
  const Listed dataset({0});
  const Loader loader(dataset, {.batch = 1});
  const auto on_a_thread = [&](int64_t step) {
    return std::async(std::launch::async, [&] { return loader.batch(step).input.tensor(); }).get();
  };
  EXPECT_FALSE(equal(on_a_thread(1), on_a_thread(2)));
  EXPECT_TRUE(same_bits(on_a_thread(1), loader.batch(1).input.tensor()));
}

/// Sample i has i + 1 numbers, each of which is the epoch.
struct Growing final : EpochDataset {
  int64_t size() const override { return 3; }
  Example get_in_epoch(int64_t index, int64_t epoch) const override {
    return {full({index + 1}, epoch), {index}};
  }
};

Example pad_to_three(std::vector<Example> samples) {
  for (Example& sample : samples) {
    const Tensor x = sample.input.tensor();
    sample.input = pad(x, {0, 3 - x.size(0)}, PadMode::constant, -1);
  }
  return default_collate(samples);
}

TEST(Loader, CollateGetsEachSampleInItsOwnEpochAtAnyStep) {
  const Growing dataset;
  const Loader loader(dataset, {.batch = 2, .shuffle = false, .collate = pad_to_three});
  const Example batch = loader.batch(7);
  EXPECT_THAT(batch.input.tensor().to_vector<float>(), ElementsAre(4, 4, 4, 5, -1, -1));
  EXPECT_THAT(batch.target.tensor().to_vector<int64_t>(), ElementsAre(2, 0));
  EXPECT_EQ(Loader(dataset, {.batch = 1}).batch(7).input.tensor()[0][0].item(), 2);
  EXPECT_ERROR(Loader(dataset, {.batch = 2, .shuffle = false}).batch(0), ShapeError,
               "is (1) in one sample and (2) in another; give the loader a collate function");
}

TEST(Loader, ARandomCollateRepeatsItselfAndIsPartOfTheIdentity) {
  const TensorDataset dataset(zeros({4, 2}), zeros({4}));
  const Loader loader(dataset, {.batch = 2, .collate = [](const std::vector<Example>& samples) {
                                  return Example{randn({std::ssize(samples), 2}),
                                                 default_collate(samples).target};
                                }});
  EXPECT_TRUE(same_bits(loader.batch(1).input.tensor(), loader.batch(1).input.tensor()));
  EXPECT_FALSE(equal(loader.batch(1).input.tensor(), loader.batch(2).input.tensor()));
  EXPECT_EQ(loader.identity(), loader.identity());
  EXPECT_NE(loader.identity(), Loader(dataset, {.batch = 2}).identity());
}

}  // namespace
}  // namespace troupe::test
