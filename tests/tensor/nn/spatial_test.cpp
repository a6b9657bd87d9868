// Convolution, pooling, resizing and batch normalization, beyond their rows in ops_test.cpp.

#include "troupe/tensor/spatial.hpp"

#include <limits>
#include <random>
#include <thread>

#include <gtest/gtest.h>

#include "reference.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

struct ConvolutionCase {
  bool transposed = false;
  Tensor x, weight;
  ConvOptions options;

  /// The result and both gradients. It has a thread of its own, so that the budget ends with it.
  Tensors run(TensorOptions where, int threads) const {
    Tensors results;
    std::jthread([&] {
      set_thread_budget(threads);
      manual_seed(0);
      const Tensor input = x.to(where).detach().requires_grad_();
      const Tensor filters = weight.to(where).detach().requires_grad_();
      const Tensor y = (transposed ? conv_transpose2d : conv2d)(input, filters, {}, options);
      y.backward(randn(y.shape(), y.device()));
      results = {y, input.grad(), filters.grad()};
    }).join();
    return results;
  }
};

/// Channels lie below, at and past the vectors' widths and their multiples.
ConvolutionCase random_convolution(unsigned seed) {
  std::mt19937 random(seed);
  const auto pick = [&](std::initializer_list<int64_t> among) {
    return among.begin()[random() % among.size()];
  };
  const auto pair = [&](std::initializer_list<int64_t> among) {
    return Extent{pick(among), pick(among)};
  };
  const bool transposed = seed % 2 == 1;
  ConvOptions options{.stride = pair({1, 1, 2, 3}),
                      .padding = pair({0, 1, 3}),
                      .dilation = pair({1, 1, 2}),
                      .groups = pick({1, 1, 3})};
  if (transposed) options.output_padding = {options.stride.values[0] - 1, 0};

  const UseRandomKey key(seed);
  const Tensor weight = randn({options.groups * pick({1, 5, 16, 19, 33}),
                               pick({1, 3, 8, 17, 32, 35}), pick({1, 2, 3}), pick({1, 3, 4})});
  const int64_t channels = transposed ? weight.size(0) : weight.size(1) * options.groups;
  return {transposed, randn({pick({1, 3}), channels, pick({7, 10}), pick({7, 13})}), weight,
          options};
}

TEST(DeviceConvolution, FusedKernelMatchesItsFallback) {
  for (unsigned seed = 0; seed < 180; ++seed) {
    const ConvolutionCase convolution = random_convolution(seed);
    const Tensors expected = convolution.run(DType::f64, 1);
    for (const int threads : {1, 3}) {
      const Tensors actual = convolution.run(test_device(), threads);
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_TRUE(close(actual[i], expected[i], 0, 1e-5 * max(abs(expected[i])).item()))
            << "result " << i << " of seed " << seed << " on " << threads << " threads";
      }
    }
  }
}

TEST(DeviceConvolution, GivesTheSameBitsOnEveryRunAndInAnyLayout) {
  const ConvolutionCase plain{false, randn({7, 19, 13, 11}), randn({17, 19, 3, 3}), {.padding = 1}};
  ConvolutionCase column_major = plain;
  column_major.x = plain.x.transpose().clone().transpose();
  for (const int threads : {1, 3}) {
    const Tensors first = plain.run(test_device(), threads);
    for (int run = 0; run < 5; ++run) {
      const Tensors again = column_major.run(test_device(), threads);
      for (size_t i = 0; i < first.size(); ++i) EXPECT_TRUE(same_bits(again[i], first[i]));
    }
  }
}

TEST(Convolution, SplitBackwardPutsOffTheWeightsGradientAndGivesTheSameSum) {
  const Tensor x = randn({2, 3, 9});
  const Tensor whole = randn({3, 3, 2}).requires_grad_();
  const Tensor split = whole.detach().requires_grad_();
  for (const auto convolve : {conv1d, conv_transpose1d}) {
    sum(square(convolve(x, whole, {}, {}))).backward();
    autograd::DeferredGradients deferred;
    const auto sink = [&](const Tensor& leaf, const autograd::Gradient& gradient) {
      EXPECT_FALSE(gradient.tensor().defined()) << "it was computed at once";
      deferred.sink()(leaf, gradient);
    };
    const Tensor loss = sum(square(convolve(x, split, {}, {})));
    autograd::backward({autograd::gradient_edge(loss)}, {ones({})}, {.sink = sink});
    deferred.accumulate();
    EXPECT_TRUE(same_bits(split.grad(), whole.grad()));
  }
}

TEST(Spatial, EmptyBatchGivesAnEmptyResultAndZeroGradients) {
  const Tensor x = ones({0, 2, 5, 5}).requires_grad_();
  const Tensor weight = ones({3, 2, 2, 2}).requires_grad_();
  const Tensor y = upsample(avg_pool2d(max_pool2d(conv2d(x, weight), 2), 2), 3);
  EXPECT_EQ(y.shape(), (Shape{0, 3, 3, 3}));
  sum(y).backward();
  EXPECT_TRUE(same_bits(weight.grad(), zeros_like(weight)));
}

TEST(Spatial, MaxPoolPassesNaNOnAndNeverChoosesPadding) {
  constexpr float inf = std::numeric_limits<float>::infinity();
  const Tensor x = tensor({-inf, 1.F, std::numeric_limits<float>::quiet_NaN(), -2.F}, {1, 1, 4});
  const Tensor y = max_pool1d(x.requires_grad_(), 2, {.padding = 1});
  EXPECT_TRUE(same_bits(y.flatten(), index_select(x.flatten(), 0, tensor({0, 2, 3}))));
  sum(y).backward();
  EXPECT_TRUE(same_bits(x.grad().flatten(), tensor({1.F, 0.F, 1.F, 1.F})));
}

TEST(Spatial, ErrorsGiveTheOperationAndTheValues) {
  const Tensor x = ones({1, 4, 5, 5});
  const Tensor w = ones({4, 4, 3, 3});
  EXPECT_ERROR(conv2d(x[0], w), ShapeError,
               "conv2d: (4, 5, 5) is not [batch, channels, height, width]");
  EXPECT_ERROR(conv2d(x, w, {}, {.groups = 2}), ShapeError, "(4, 4, 3, 3) with groups = 2");
  EXPECT_ERROR(conv2d(x, w, {}, {.groups = 0}), ShapeError, "with groups = 0");
  EXPECT_ERROR(conv2d(x, w, ones({3})), ShapeError, "the bias (3) does not fit 4 output channels");
  EXPECT_ERROR(conv2d(x, w.to(DType::f64)), TypeError, "one tensor is f32 and another f64");
  EXPECT_ERROR(conv2d(x, w, {}, {.stride = 0}), ShapeError, "the stride is 0, but must be from 1");
  EXPECT_ERROR(conv2d(x, w, {}, {.padding = -1}), ShapeError, "the padding is -1");
  EXPECT_ERROR(conv2d(x, w, {}, {.dilation = {1, 3}}), ShapeError, "spans (3, 7) does not fit");
  EXPECT_ERROR(conv2d(x, w, {}, {.output_padding = 1}), ShapeError, "only a transposed");
  EXPECT_ERROR(conv1d(x[0], ones({1, 5, 1}), {}, {.stride = {1, 1}}), ShapeError, "has 2 numbers");
  EXPECT_ERROR(conv_transpose2d(x, w, {}, {.output_padding = 1}), ShapeError,
               "less than the stride");
  EXPECT_ERROR(conv_transpose2d(x, w, {}, {.padding = 4}), ShapeError, "leaves nothing");
  EXPECT_ERROR(max_pool2d(x, 3, {.padding = 2}), ShapeError, "a window of 3 allows at most 1");
  EXPECT_ERROR(avg_pool2d(x.to(DType::i32), 2), TypeError, "avg_pool2d: i32 is not floating point");
  EXPECT_ERROR(upsample(x, 0), ShapeError, "upsample: the size is 0");
  EXPECT_ERROR(batch_norm(ones({1, 4})), ShapeError, "(1, 4) has fewer than 2 values per channel");
  EXPECT_ERROR(batch_norm(x, ones({5})), ShapeError,
               "(5) does not fit the channels of (1, 4, 5, 5)");
  EXPECT_ERROR(nn::Conv2d(4, 6, 3, {.groups = 4}), ShapeError,
               "4 groups do not divide both 4 and 6");
}

/// The twin of the model in `train_image_model` in tests/reference/make_ops.py, with its weights.
struct ImageModel : nn::Sequential {
  nn::BatchNorm& first = add<nn::BatchNorm>(4, 0.01, 0.3);
  Tensor x = reference("image_model/x");

  ImageModel() {
    add<nn::Conv2d>(4, 6, Extent{3, 2}, ConvOptions{.padding = 1, .groups = 2});
    add<nn::MaxPool2d>(2);
    add<nn::ConvTranspose2d>(6, 3, 3, ConvOptions{.stride = 2, .groups = 3}, false);
    add<nn::Upsample>(Extent{2, 1}, Interpolation::bilinear);
    add<nn::AvgPool2d>(3, PoolOptions{.stride = 2});
    add<nn::Apply>([](const Tensor& images) { return images.flatten(2); });
    add<nn::Conv1d>(3, 5, 3, ConvOptions{.stride = 2});
    add<nn::MaxPool1d>(2);
    add<nn::ConvTranspose1d>(5, 2, 2);
    add<nn::AvgPool1d>(2);
    load(references_under("image_model/start/"));
  }

  void expect_state(const std::string& when) const {
    const Weights expected = references_under("image_model/" + when + "/");
    EXPECT_EQ(weights().size(), expected.size());
    for (const nn::NamedTensor& named : named_tensors()) {
      EXPECT_TRUE(close(named.tensor, expected.at(named.name).read(), 1e-6, 0)) << named.name;
    }
  }
};

TEST(SpatialLayers, MatchPyTorchInTrainingAndThenInEvaluation) {
  ImageModel model;
  const Tensor y = model(model.x);
  EXPECT_TRUE(close(y, reference("image_model/training")));
  sum(square(y)).backward();
  for (const nn::NamedTensor& named : model.named_tensors()) {
    if (!named.is_parameter()) continue;
    EXPECT_TRUE(close(named.tensor.grad(), reference("image_model/grad/" + named.name)))
        << named.name;
  }
  model.eval();
  EXPECT_TRUE(close(model(model.x), reference("image_model/evaluation")));
  model.expect_state("after");
}

TEST(SpatialLayers, StartFromPyTorchsDistributions) {
  manual_seed(1);
  const nn::Conv2d grouped(8, 300, 5, {.groups = 2});
  EXPECT_NEAR(max(grouped.weight).item(), 0.1, 1e-4);
  EXPECT_NEAR(min(grouped.bias).item(), -0.1, 5e-3);
  EXPECT_NEAR(max(nn::ConvTranspose1d(300, 20, 5).weight).item(), 0.1, 1e-4);
  for (const nn::BatchNorm norm(4); const nn::NamedTensor& named : norm.named_tensors()) {
    EXPECT_TRUE(same_bits(named.tensor, reference("image_model/start/0." + named.name)));
  }
}

TEST(BatchNorm, UnevenMicrobatchesMakePyTorchsOneUpdateForTheWholeBatch) {
  ImageModel model;
  nn::Observations observations;
  const nn::Observations::Scope scope(observations);
  for (const Tensor& microbatch : split(model.x, {4, 1, 2})) {
    EXPECT_TRUE(same_bits(model.first(microbatch), batch_norm(microbatch, {}, {}, 0.01)));
  }
  model.expect_state("start");
  observations.apply();
  model.expect_state("after");
}

TEST(BatchNorm, RunningVarianceKeepsItsPrecisionFarFromZero) {
  const Tensor x = 10'000 + randn({64, 3});
  nn::BatchNorm norm(3, 1e-5, 1);
  nn::Observations observations;
  const nn::Observations::Scope scope(observations);
  for (const Tensor& microbatch : chunk(x, 3)) norm(microbatch);
  observations.apply();
  EXPECT_TRUE(close(norm.running_var, var(x.to(DType::f64), 0), 1e-3));
}

}  // namespace
}  // namespace troupe::test
