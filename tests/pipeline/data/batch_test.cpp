#include "troupe/pipeline/batch.hpp"

#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

const auto unchanged = [](const auto& arguments) { return arguments; };

TEST(Batch, OneTensorIsAtomic) {
  const Tensor x = ones({2});
  const Batch batch(x);
  EXPECT_TRUE(batch.is_atomic());
  EXPECT_EQ(batch.size(), 1);
  EXPECT_TRUE(batch.tensor().is(x) && batch[0].tensor().is(x) && batch.begin()->tensor().is(x));
  EXPECT_ERROR(batch.tensors(), TypeError, "one tensor");
  EXPECT_TRUE(batch.call(unchanged).is_atomic());
}

TEST(Batch, TwoTensorsAreAList) {
  const Tensors pair{ones({1}), zeros({1})};
  const Batch batch{pair[0], pair[1]};
  EXPECT_FALSE(batch.is_atomic());
  EXPECT_EQ(batch.size(), 2);
  for (size_t i = 0; const Value& value : batch) {
    EXPECT_TRUE(value.tensor().is(pair[i]) && batch[i].tensor().is(pair[i]) &&
                batch.tensors()[i].is(pair[i]));
    ++i;
  }
  EXPECT_ERROR(batch.tensor(), TypeError, "list of 2");
  EXPECT_ERROR(batch[2], ShapeError, "none at 2");
  EXPECT_FALSE(batch.call(unchanged).is_atomic());
}

TEST(Batch, AssignmentKeepsAtomicity) {
  const Tensor old = zeros({1});
  const Tensor fresh = ones({1});
  Batch one(old);
  Batch two{old, old};
  one[0] = two[0] = fresh;
  EXPECT_TRUE(one.tensor().is(fresh));
  EXPECT_TRUE(!two.is_atomic() && two[0].tensor().is(fresh) && two[1].tensor().is(old));

  one.assign({old});
  two.assign({old});
  EXPECT_TRUE(one.tensor().is(old));
  EXPECT_TRUE(!two.is_atomic() && two.size() == 1 && two[0].tensor().is(old));
}

TEST(Batch, CheckWantsTensorsOnTheDevice) {
  const Tensor x = ones({1});
  EXPECT_NO_THROW(check({}, x));
  EXPECT_NO_THROW(check({}, {x, x}));
  EXPECT_ERROR(check({}, {42}), TypeError, "no tensor");
  EXPECT_ERROR(check({}, {"text"}), TypeError, "no tensor");
  EXPECT_ERROR(check({Device::Kind::cuda}, x), TypeError, "on cpu, not on cuda:0");
  static_assert(!std::is_constructible_v<Value, Batch>, "groups do not nest");
}

TEST(Batch, GatherJoinsWhatScatterDivides) {
  const Batch batch{randn({2, 1}), randn({4, 2})};
  const std::vector<Batch> halves = scatter(batch, 2);
  ASSERT_EQ(halves.size(), 2);
  for (const Batch& half : halves) {
    EXPECT_EQ(half[0].tensor().shape(), Shape({1, 1}));
    EXPECT_EQ(half[1].tensor().shape(), Shape({2, 2}));
  }
  for (const size_t i : {0, 1})
    EXPECT_TRUE(same_bits(gather(halves)[i].tensor(), batch[i].tensor()));
  EXPECT_TRUE(same_bits(gather(scatter(batch[0].tensor(), 2)).tensor(), batch[0].tensor()));
}

TEST(Batch, UnevenRowsGoToTheFirstMicrobatches) {
  const auto rows = [](int64_t total, int count) {
    std::vector<int64_t> sizes;
    for (const Batch& part : scatter(ones({total}), count)) sizes.push_back(part.tensor().size(0));
    return sizes;
  };
  EXPECT_EQ(rows(7, 3), std::vector<int64_t>({3, 2, 2}));
  EXPECT_EQ(rows(2, 4), std::vector<int64_t>({1, 1}));
}

TEST(Batch, EverythingElseGoesWholeToEachMicrobatch) {
  const Tensor table = ones({4});
  for (const Batch& part : scatter({ones({4}), 7, 0.5, "text", Value(), Value::whole(table)}, 2)) {
    EXPECT_EQ(part[1].integer(), 7);
    EXPECT_EQ(part[2].real(), 0.5);
    EXPECT_EQ(part[3].text(), "text");
    EXPECT_TRUE(part[4].is_null());
    EXPECT_TRUE(part[5].tensor().is(table));
  }
}

TEST(Batch, DealtMicrobatchesComeBackAsTheyWere) {
  const Tensor three = ones({3});
  const Batch dealt = Batch::dealt({three, Batch{ones({1, 5}), 7}});
  const std::vector<Batch> parts = scatter(dealt, 4);
  ASSERT_EQ(parts.size(), 2);
  EXPECT_TRUE(parts[0].tensor().is(three));
  EXPECT_EQ(parts[1][1].integer(), 7);
  EXPECT_ERROR(scatter(dealt, 1), ShapeError, "dealt into 2 microbatches");
}

TEST(Batch, InputsThatSplitDifferentlyAreRefused) {
  EXPECT_ERROR(scatter({ones({4}), ones({2})}, 3), ShapeError, "into 2 microbatches");
  EXPECT_ERROR(scatter(ones({}), 2), ShapeError, "no rows");
}

TEST(Gather, ValuesThatDifferAndAreNoRowsAreAnError) {
  EXPECT_ERROR(gather({{ones({1}), 1}, {ones({1}), 2}}), TypeError, "value 1 differs");
}

}  // namespace
}  // namespace troupe::test
