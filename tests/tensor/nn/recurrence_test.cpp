#include "troupe/tensor/recurrence.hpp"

#include "graph_checks.hpp"

namespace troupe::test {
namespace {

class DeviceRecurrence : public testing::Test {
 protected:
  void SetUp() override { manual_seed(1); }

  /// Two heads share each key, and the keys are alike, as they are in a repetitive text.
  static Tensors rule_leaves(int64_t batch, int64_t time, int64_t width, double most_decay = 1) {
    const Tensor key = 1 + noise({batch, time, 1, width}) / 2;
    const auto uniform = [&] { return rand({batch, time, 2}, test_device()); };
    Tensors leaves{noise(key.shape()), key / norm(key, -1, true),
                   noise({batch, time, 2, width + 3}), -most_decay * square(uniform()), uniform()};
    for (const Tensor& leaf : leaves) leaf.requires_grad_();
    return leaves;
  }

  static DeltaRuleInputs inputs_of(const Tensors& x) { return {x[0], x[1], x[2], x[3], x[4]}; }

  static Tensors each(Tensors all, const auto& change) {
    for (Tensor& x : all) x = change(x);
    return all;
  }

  /// The rule as its header states it, in f64 on the CPU.
  static Tensor step_by_step(const Tensors& leaves) {
    const Tensors x = each(leaves, [](const Tensor& leaf) { return leaf.to({DType::f64, {}}); });
    Tensor state = zeros({}, DType::f64);
    Tensors results;
    for (int64_t t = 0; t < x[0].size(1); ++t) {
      const Tensors now =
          each(x, [&](const Tensor& all) { return all.select(1, t).unsqueeze(-1); });
      state = state * exp(now[3]).unsqueeze(-1);
      const Tensor error = now[2].transpose() - sum(state * now[1], -2, true);
      state = state + now[4].unsqueeze(-1) * now[1] * error;
      results.push_back(sum(state * now[0], -2));
    }
    return stack(results, 1);
  }

  static void expect_same_function(const Tensor& actual, const Tensor& expected,
                                   const Tensors& leaves) {
    const Tensor direction = randn(actual.shape());
    const auto results = [&](const Tensor& y) {
      Tensors all = autograd::grad(sum(y * direction.to(y.device())), leaves);
      all.push_back(y);
      return all;
    };
    const Tensors wanted = results(expected);
    for (size_t i = 0; const Tensor& result : results(actual)) {
      EXPECT_TRUE(close(result, wanted[i], 0, 2e-5 * max(abs(wanted[i])).item())) << "result " << i;
      ++i;
    }
  }
};

TEST_F(DeviceRecurrence, DeltaRuleAndItsGradientsFollowTheDefinition) {
  for (const auto& [time, width, most_decay] :
       {std::tuple(1, 3, 1.0), {70, 5, 0.01}, {33, 66, 8.0}}) {
    SCOPED_TRACE(fmt::format("{} steps", time));
    const Tensors leaves = rule_leaves(time == 70 ? 2 : 1, time, width, most_decay);
    expect_same_function(gated_delta_rule(inputs_of(leaves)), step_by_step(leaves), leaves);
  }
}

TEST(Recurrence, KernelMatchesTheComposedRuleOverALongText) {
  const Tensor key = randn({1, 3000, 1, 4});
  const Tensors leaves{randn(key.shape()).requires_grad_(),
                       (key / norm(key, -1, true)).requires_grad_(),
                       randn(key.shape()).requires_grad_(), (-rand({1, 3000, 1})).requires_grad_(),
                       rand({1, 3000, 1}).requires_grad_()};
  const auto gradients = [&](DType dtype) {
    const Tensor y =
        gated_delta_rule({leaves[0], leaves[1], leaves[2].to(dtype), leaves[3], leaves[4]});
    return autograd::grad(sum(square(y)), leaves);
  };
  const Tensors expected = gradients(DType::f64);
  for (size_t i = 0; const Tensor& gradient : gradients(DType::f32)) {
    EXPECT_TRUE(close(gradient, expected[i], 0, 2e-6 * max(abs(expected[i])).item())) << i;
    ++i;
  }
}

TEST_F(DeviceRecurrence, PackedSequencesDoNotMeet) {
  const std::vector<int64_t> lengths{6, 1, 2, 9};
  const auto one_by_one = [&](const Tensors& all, const auto& compute) {
    Tensors parts;
    for (int64_t first = 0; const int64_t length : lengths) {
      parts.push_back(
          compute(each(all, [&](const Tensor& x) { return x.narrow(1, first, length); })));
      first += length;
    }
    return cat(parts, 1);
  };
  const Tensors leaves = rule_leaves(1, 18, 4);
  expect_same_function(gated_delta_rule(inputs_of(leaves), lengths),
                       one_by_one(leaves, step_by_step), leaves);

  const Tensor x = weight({1, 18, 21});
  const Tensor taps = weight({21, 4});
  const auto by_conv2d = [&](const Tensors& part) {
    const Tensor padded = cat({zeros({1, 3, 21}, DType::f64), part[0].to({DType::f64, {}})}, 1);
    const Tensor weights = taps.to({DType::f64, {}}).view({21, 1, 1, 4});
    return conv2d(padded.transpose().unsqueeze(2), weights, {}, {.groups = 21})
        .squeeze(2)
        .transpose();
  };
  expect_same_function(causal_convolution(x, taps, lengths), one_by_one({x}, by_conv2d), {x, taps});
  EXPECT_ERROR(causal_convolution(x, taps, {17}), ShapeError, "the lengths 17");
}

TEST_F(DeviceRecurrence, StateCarriesATextFromOneCallToTheNext) {
  const Tensors leaves = rule_leaves(2, 9, 5);
  Tensor state;
  Tensors parts;
  for (const auto& [first, length] : {std::pair(0, 5), {5, 1}, {6, 3}}) {
    const auto part = [&](const Tensor& x) { return x.narrow(1, first, length); };
    parts.push_back(continue_delta_rule(inputs_of(each(leaves, part)), state));
  }
  EXPECT_TRUE(close(cat(parts, 1), step_by_step(leaves), 0, 1e-5));
}

}  // namespace
}  // namespace troupe::test
