// Sorting, running sums and random choices, at sizes and on values that the table of operations
// lacks.

#include <algorithm>
#include <cmath>
#include <utility>

#include "graph_checks.hpp"

namespace troupe::test {
namespace {

using Indices = std::vector<int64_t>;

TEST(DeviceSort, NanIsLargestZerosAreEqualAndTiesKeepTheirOrder) {
  const Tensor values = tensor({NAN, 0.F, INFINITY, -0.F, -NAN, -INFINITY, 0.F, -1.F});
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32, DType::f64}) {
    const Tensor x = values.to({dtype, test_device()});
    EXPECT_EQ(argsort(x).to_vector<int64_t>(), (Indices{5, 7, 1, 3, 6, 2, 0, 4}));
    EXPECT_EQ(argsort(x, 0, true).to_vector<int64_t>(), (Indices{0, 4, 2, 1, 3, 6, 7, 5}));
    EXPECT_EQ(topk(x, 3).indices.to_vector<int64_t>(), (Indices{0, 4, 2}));
    EXPECT_EQ(topk(x, 3, 0, false).indices.to_vector<int64_t>(), (Indices{5, 7, 1}));
  }
  const Tensor large = tensor<int64_t>({INT64_MAX, INT64_MIN, INT64_MAX - 1, -1}).to(test_device());
  EXPECT_EQ(argsort(large).to_vector<int64_t>(), (Indices{1, 3, 2, 0}));
}

TEST(DeviceSort, LongRowsWithManyTiesSortByValueAndThenByPosition) {
  for (const int64_t n : {1, 32, 33, 97, 1030}) {
    const Tensor x = randint(-20, 20, {3, n}).to(DType::f32);
    Tensors rows;
    for (const Tensor& row : unbind(x)) {
      const auto values = row.to_vector<float>();
      Indices order = arange(n).to_vector<int64_t>();
      std::ranges::sort(order, {}, [&](int64_t i) { return std::pair(-values[i], i); });
      rows.push_back(tensor(order));
    }
    const Tensor here = x.to(test_device());
    EXPECT_TRUE(same_bits(argsort(here, 1, true), stack(rows))) << n;
    for (const int64_t k : {int64_t{0}, n / 100 + 1, n / 2}) {
      EXPECT_TRUE(same_bits(topk(here, k).indices, stack(rows).narrow(1, 0, k)))
          << k << " of " << n;
    }
  }
  const Tensor fine = 1 + 1e-12 * randn({600}, {DType::f64, test_device()});
  EXPECT_TRUE(std::ranges::is_sorted(sort(cat({fine, -fine})).values.to_vector<double>()));
  EXPECT_EQ(sort(noise({2, 0})).values.shape(), (Shape{2, 0}));
  EXPECT_ERROR(topk(ones({2, 3}), 4), ShapeError, "use a k from 0 to 3");
}

TEST(DeviceCumsum, LongLinesAddUpInBothDirections) {
  for (const Shape& shape :
       {Shape{1, 4200, 1}, Shape{2, 65, 3}, Shape{2, 2, 300}, Shape{2, 0, 3}}) {
    const Tensor x = randint(-9, 10, shape, test_device()).to(DType::f32).requires_grad_();
    const Tensor y = cumsum(x, 1);
    EXPECT_TRUE(equal(y - pad(y, {0, 0, 1, 0}).slice(1, 0, shape[1]), x)) << to_string(shape);
    y.backward(x.detach());
    EXPECT_TRUE(equal(x.grad(), sum(x, 1, true) - y + x)) << to_string(shape);
  }
}

TEST(DeviceCumsum, SmallTermsAreNotLostBesideALargeSum) {
  const Tensor x = cat({full({1}, 1 << 24), ones({100})}).to(test_device());
  EXPECT_EQ(cumsum(x, 0)[100].item(), (1 << 24) + 100);
}

/// Expects each value's count in `drawn` within five standard deviations of its chance.
void expect_chances(const Tensor& drawn, const std::vector<double>& chances) {
  const Indices values = drawn.to_vector<int64_t>();
  const auto n = static_cast<double>(values.size());
  for (int64_t value = 0; const double p : chances) {
    const auto count = static_cast<double>(std::ranges::count(values, value));
    EXPECT_NEAR(count, n * p, 5 * std::sqrt(n * p * (1 - p))) << "the value " << value;
    ++value;
  }
}

TEST(DeviceMultinomial, WithReplacementEachRowFollowsItsWeights) {
  const UseRandomKey key(3);
  const Tensor weights =
      tensor({0.0, 1.0, 0.0, 3.0, 4.0, 0.0, 1e308, 0.0, 0.0, 0.0, 0.0, 1e308}, {2, 6});
  const Tensor drawn = multinomial(weights.to(test_device()), 4000, true);
  expect_chances(drawn[0], {0, 0.125, 0, 0.375, 0.5, 0});
  expect_chances(drawn[1], {0.5, 0, 0, 0, 0, 0.5});
  EXPECT_EQ(multinomial(ones({1}, test_device()), 2, true).to_vector<int64_t>(), (Indices{0, 0}));
}

TEST(DeviceMultinomial, WithoutReplacementEachDrawFollowsTheWeightsThatAreLeft) {
  const UseRandomKey key(4);
  const Tensor weights = tensor({0.5F, 0.F, 0.3F, 0.2F}).to(test_device());
  const Tensor drawn = multinomial(weights.expand({4000, 4}), 3);
  expect_chances(drawn.select(1, 0), {0.5, 0, 0.3, 0.2});
  expect_chances(drawn.select(1, 1), {0.3 * 5 / 7 + 0.2 * 5 / 8, 0, 0.5 * 3 / 5 + 0.2 * 3 / 8,
                                      0.5 * 2 / 5 + 0.3 * 2 / 7});
  EXPECT_TRUE(all(sort(drawn).values.to(Device{}) == tensor<int64_t>({0, 2, 3})).item<bool>());
}

TEST(DeviceMultinomial, BadWeightsAreRefusedByTheirRow) {
  const auto draw = [](float weight, int64_t samples) {
    return multinomial(tensor({1.F, 1.F, 0.F, weight}, {2, 2}).to(test_device()), samples)
        .to_vector<int64_t>();
  };
  for (const float weight : {-1.F, NAN, INFINITY}) {
    EXPECT_ERROR(draw(weight, 1), InputError,
                 "row 1 has a weight that is negative, infinite or NaN");
  }
  EXPECT_ERROR(draw(0, 1), InputError, "all weights of row 1 are 0");
  EXPECT_ERROR(draw(1, 2), InputError, "row 1 has fewer positive weights");
  EXPECT_ERROR(draw(1, 3), InputError, "cannot draw 3 different samples from 2 choices");
  EXPECT_ERROR(multinomial(ones({2, 2, 2}), 1), ShapeError, "the weights are (2, 2, 2)");
  EXPECT_EQ(draw(1, 1)[1], 1);
}

TEST(DeviceRandperm, EveryOrderIsEquallyLikely) {
  const UseRandomKey key(5);
  EXPECT_TRUE(same_bits(sort(randperm(300, test_device())).values, arange(300)));
  EXPECT_EQ(randperm(0, test_device()).numel(), 0);
  EXPECT_ERROR(randperm(-1), InputError, "n is -1");
  Indices orders;
  for (int i = 0; i < 600; ++i) {
    const Indices order = randperm(3).to_vector<int64_t>();
    orders.push_back(2 * order[0] + (order[1] < order[2] ? 0 : 1));
  }
  expect_chances(tensor(orders), std::vector(6, 1.0 / 6));
}

Tensors random_choices(const Tensors& in) {
  return {multinomial(in[0], 5), multinomial(in[0], 5, true), randperm(70, in[0].device()),
          pad(cumsum(sort(in[0]).values, 1), {2, 1}, PadMode::reflect)};
}

TEST(DeviceRandomChoices, ReplayFromAGraphWhichStillChecksTheWeights) {
  const Tensor weights = rand({2, 70}, test_device());
  const auto results = expect_replays_equal(random_choices, {{weights}, {weights}, {1 - weights}});
  EXPECT_FALSE(equal(results[0][0], results[1][0]));
  const TensorFunction replay = compile(random_choices);
  replay({weights});
  EXPECT_ERROR(sum(replay({-weights})[0]).item(), InputError, "a weight that is negative");
}

TEST(CudaRandomChoices, AreTheCpusUnderTheSameKey) {
  REQUIRE_CUDA(1);
  const Tensor weights = rand({3, 200});
  const auto on = [&](Device device) {
    const UseRandomKey key(6);
    return random_choices({weights.to(device)});
  };
  const Tensors expected = on({});
  for (size_t i = 0; const Tensor& result : on(cuda())) EXPECT_TRUE(close(result, expected[i++]));
}

}  // namespace
}  // namespace troupe::test
