// Fused kernels keep their precision where a softmax's scores are far from zero.

#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

/// `f`'s result, and its gradients.
Tensors with_gradients(const std::function<Tensor(const Tensors&)>& f, Tensors operands,
                       TensorOptions options) {
  for (Tensor& x : operands) x = x.to(options).detach().requires_grad_();
  const Tensor y = f(operands);
  Tensors results = autograd::grad(sum(y), operands);
  results.push_back(y.detach());
  return results;
}

void expect_as_in_f64(const std::function<Tensor(const Tensors&)>& f, const Tensors& operands) {
  const Tensors expected = with_gradients(f, operands, DType::f64);
  for (size_t i = 0; const Tensor& actual : with_gradients(f, operands, test_device())) {
    const double scale = max(abs(expected[i])).item();
    EXPECT_TRUE(close(actual, expected[i], 0, 1e-4 * scale)) << "result " << i;
    ++i;
  }
}

TEST(DeviceLargeScores, CrossEntropyAndItsGradient) {
  const Tensor targets = randint(0, 37, {5});
  expect_as_in_f64(
      [&](const Tensors& x) {
        return cross_entropy(x[0], targets.to(x[0].device()), Reduce::none);
      },
      {randn({5, 37}) + 1e6});
}

// Small integers, so that the scores themselves are exact in f32.
TEST(DeviceLargeScores, AttentionsGradients) {
  const auto whole = [] { return randint(-1, 2, {1, 2, 19, 4}).to(DType::f32); };
  const Tensor shared = full({1, 2, 19, 1}, 1000);
  expect_as_in_f64(
      [&](const Tensors& x) {
        const Tensor large = shared.to(x[0].options());
        return attention(cat({x[0], large}, -1), cat({x[1], large}, -1), x[2],
                         {.causal = true, .scale = 1});
      },
      {whole(), whole(), randn({1, 2, 19, 4})});
}

TEST(DeviceLargeScores, AttentionThatLooksAtOneKeyGivesItsQueryNoGradient) {
  const Tensor query = (1000 * randn({1, 1, 9, 16}, test_device())).requires_grad_();
  const Tensor key = 1000 * randn({1, 1, 9, 16}, test_device());
  const Tensor y = attention(query, key, randn({1, 1, 9, 16}, test_device()));
  EXPECT_EQ(max(abs(autograd::grad(sum(square(y)), {query})[0])).item(), 0);
}

}  // namespace
}  // namespace troupe::test
