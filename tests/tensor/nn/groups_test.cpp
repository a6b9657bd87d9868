#include "troupe/tensor/groups.hpp"

#include <cmath>

#include "graph_checks.hpp"
#include "troupe/tensor/quantize.hpp"

namespace troupe::test {
namespace {

using Indices = std::vector<int64_t>;

class DeviceGroups : public testing::Test {
 protected:
  void SetUp() override { manual_seed(1); }

  /// No choice falls on the last group.
  static Groups random_groups(int64_t choosers, int64_t groups) {
    return sort_into_groups(randint(0, groups - 1, {choosers, 2}).to(test_device()), groups);
  }

  static Tensor one_group_at_a_time(const Tensor& x, const Tensor& weights, const Groups& groups) {
    const Tensors matrices = chunk(weights, groups.ends.numel());
    Tensors parts;
    for (int64_t first = 0; const int64_t end : groups.ends.to_vector<int64_t>()) {
      parts.push_back(linear(x.slice(0, std::exchange(first, end), end), matrices[parts.size()]));
    }
    return cat(parts);
  }
};

TEST_F(DeviceGroups, TopKTakesTheLargestFirstAndNoPositionTwice) {
  const Tensor x = tensor({1.F, 3.F, 3.F, 2.F, -INFINITY, 0.F, -INFINITY, -INFINITY}, {2, 4});
  EXPECT_EQ(top_k_indices(x.to(test_device()), 3).to_vector<int64_t>(),
            Indices({1, 2, 3, 1, 0, 2}));
  EXPECT_ERROR(top_k_indices(x, 5), ShapeError, "cannot take 5");
}

TEST_F(DeviceGroups, SortKeepsTheOrderWithinAGroup) {
  const Tensor choices = tensor<int64_t>({3, 0, 0, 1, 3, 1}, {3, 2}).to(test_device());
  const Groups groups = sort_into_groups(choices, 5);
  EXPECT_EQ(groups.choices.to_vector<int64_t>(), Indices({1, 2, 3, 5, 0, 4}));
  EXPECT_EQ(groups.choosers.to_vector<int64_t>(), Indices({0, 1, 1, 2, 0, 2}));
  EXPECT_EQ(groups.ends.to_vector<int64_t>(), Indices({2, 4, 4, 6, 6}));
  EXPECT_ERROR(sort_into_groups(choices, 3).ends.to_vector<int64_t>(), ShapeError, "index 3");
}

TEST_F(DeviceGroups, ProductAndItsGradientsAreThoseOfEachGroupAlone) {
  const Groups groups = random_groups(70, 3);
  for (const auto& [dtype, precision, tolerance] : {std::tuple(DType::f32, Precision::fp32, 1e-4),
                                                    {DType::f32, Precision::bf16, 0.4},
                                                    {DType::f64, Precision::fp32, 1e-12}}) {
    const UsePrecision scope(precision);
    const auto leaf = [&](const Shape& shape) { return noise(shape).to(dtype).requires_grad_(); };
    const Tensors leaves{leaf({140, 19}), leaf({3L * 67, 19}), leaf({140, 67})};
    const Tensor direction = noise({140, 67}).to(dtype);
    const auto results = [&](const Tensor& y) {
      Tensors all = autograd::grad(sum(y * direction), leaves);
      all.push_back(y);
      return all;
    };
    const Tensors actual = results(grouped_linear(leaves[0], leaves[1], groups, leaves[2]));
    const Tensors expected = results(leaves[2] + one_group_at_a_time(leaves[0], leaves[1], groups));
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(close(actual[i], expected[i], 0, tolerance)) << i << " within " << tolerance;
    }
  }
}

TEST_F(DeviceGroups, SecondPassAddsToTheGradient) {
  const Groups groups = random_groups(5, 4);
  const Tensor x = noise({10, 3});
  const Tensor weights = weight({8, 3});
  sum(grouped_linear(x, weights, groups)).backward();
  const Tensor once = weights.grad().clone();
  sum(grouped_linear(x, weights, groups)).backward();
  EXPECT_TRUE(close(weights.grad(), 2 * once));
}

TEST_F(DeviceGroups, GraphFollowsTheChoicesOfEachReplay) {
  const Tensor weights = noise({12, 4});
  const auto mix = [&](const Tensors& in) -> Tensors {
    const Groups groups = sort_into_groups(top_k_indices(in[0], 2), 4);
    return {grouped_linear(index_select(in[0], 0, groups.choosers), weights, groups)};
  };
  expect_replays_equal(mix, {{noise({9, 4})}, {noise({9, 4})}, {noise({9, 4})}});
}

TEST(Groups, StoredWeightsGiveTheBitsOfTheirValues) {
  const Groups groups = sort_into_groups(randint(0, 3, {9, 1}), 3);
  const Tensor x = randn({9, 64}).requires_grad_();
  for (const DType dtype : {DType::bf16, DType::q8, DType::q4}) {
    const Tensor stored = frozen_copy(randn({15, 64}), dtype);
    const Tensor y = grouped_linear(x, stored, groups);
    const Tensor wide =
        grouped_linear(x, is_quantized(dtype) ? dequantize(stored) : stored.to(DType::f32), groups);
    EXPECT_TRUE(same_bits(y, wide));
    EXPECT_TRUE(same_bits(autograd::grad(sum(y), {x})[0], autograd::grad(sum(wide), {x})[0]));
  }
}

}  // namespace
}  // namespace troupe::test
