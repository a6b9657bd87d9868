#include <numbers>

#include "graph_checks.hpp"

namespace troupe::test {
namespace {

/// The transform by its definition, as a product with a matrix of cosines and sines.
Tensor defined_transform(const Tensor& x) {
  const int64_t n = x.size(-1);
  const Tensor turns = arange(n).unsqueeze(1) * arange(n / 2 + 1);
  const Tensor angles = turns.to({DType::f64, x.device()}) * (-2 * std::numbers::pi) / n;
  const Tensor wide = x.to(DType::f64);
  return stack({matmul(wide, cos(angles)), matmul(wide, sin(angles))}, -1);
}

TEST(DeviceSpectral, TransformAndItsGradientFollowTheDefinitionAtAnyLength) {
  for (const DType dtype : {DType::f32, DType::f64}) {
    const double tolerance = dtype == DType::f32 ? 1e-4 : 1e-10;
    for (const int64_t n : {1, 2, 7, 12, 64}) {
      const Tensor x = noise({3, 2, n}).to(dtype).requires_grad_();
      const Tensor weights = noise({2, 2, n / 2 + 1, 2});
      const Tensor actual = rfft(x.slice(0, 1));
      const Tensor expected = defined_transform(x.slice(0, 1));
      EXPECT_TRUE(close(actual, expected, 0, tolerance)) << n;
      EXPECT_TRUE(close(autograd::grad(sum(actual * weights), {x})[0],
                        autograd::grad(sum(expected * weights), {x})[0], 0, tolerance))
          << n;
    }
  }
  EXPECT_EQ(rfft(noise({0, 4})).shape(), (Shape{0, 3, 2}));
}

TEST(DeviceSpectral, FramesAndTheirGradientsAreReflectedHoppedAndWindowed) {
  const Tensor x = weight({2, 6});
  const Tensor window = weight({4});
  const std::vector<std::pair<StftOptions, std::vector<int64_t>>> cases{
      {{.hop = 3, .window = window}, {2, 1, 0, 1, 1, 2, 3, 4, 4, 5, 4, 3}},
      {{.hop = 5, .window = window}, {2, 1, 0, 1, 3, 4, 5, 4}},
      {{.hop = INT64_MAX, .window = window}, {2, 1, 0, 1}},
      {{.window = window, .centred = false}, {0, 1, 2, 3, 1, 2, 3, 4, 2, 3, 4, 5}},
  };
  for (const auto& [options, samples] : cases) {
    const Tensor frames = index_select(x, 1, tensor(samples).to(x.device())).view({2, -1, 4});
    const Tensor expected = defined_transform(frames * window).transpose(1, 2);
    const Tensor actual = stft(x, 4, options);
    EXPECT_TRUE(close(actual, expected, 0, 1e-5));
    const Tensor mix = noise(expected.shape());
    const Tensors wanted = autograd::grad(sum(expected * mix), {x, window});
    const Tensors grads = autograd::grad(sum(actual * mix), {x, window});
    for (const int i : {0, 1}) EXPECT_TRUE(close(grads[i], wanted[i], 0, 1e-4));
  }
}

TEST(Spectral, BadArgumentsAreRefused) {
  EXPECT_ERROR(rfft(ones({})), ShapeError, "has no samples");
  EXPECT_ERROR(rfft(arange(4)), TypeError, "i64 is not floating point");
  EXPECT_ERROR(stft(ones({8}), 0), ShapeError, "must be positive");
  EXPECT_ERROR(stft(ones({8}), 4, {.hop = 0}), ShapeError, "must be positive");
  EXPECT_ERROR(stft(ones({8}), 16), ShapeError, "8 samples are too few");
  EXPECT_ERROR(stft(ones({8}), 9, {.centred = false}), ShapeError, "8 samples are too few");
  EXPECT_ERROR(stft(ones({8}), 4, {.window = ones({3})}), ShapeError, "window (3) does not fit");
}

}  // namespace
}  // namespace troupe::test
