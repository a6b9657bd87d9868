// The f32 kernels of a GPU, or of the CPU on every instruction set and on one thread or several.
// The reference is the same operation in f64 on the CPU, which takes the composed fallbacks and the
// C library's functions.

#include <cmath>
#include <functional>
#include <numbers>
#include <vector>

#include <gtest/gtest.h>

#include "cpu/targets.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"
#include "troupe/tensor/transformer.hpp"

namespace troupe::test {
namespace {

using Function = std::function<Tensor(const Tensors&)>;

Tensor on_device(const Tensor& x) { return x.to(test_device()); }

/// The result of `function` and then the gradient of each input, all computed as `options` say.
Tensors differentiate(const Function& function, const Tensors& inputs, TensorOptions options) {
  const UseRandomKey key(7);
  Tensors leaves;
  for (const Tensor& input : inputs) leaves.push_back(input.to(options).detach().requires_grad_());
  Tensors results{function(leaves)};
  results[0].backward(randn(results[0].shape(), options.device));
  for (const Tensor& leaf : leaves) results.push_back(leaf.grad());
  return results;
}

class DeviceKernels : public testing::Test {
 protected:
  void SetUp() override { manual_seed(1); }
  void TearDown() override { set_thread_budget(budget_); }

  static void on_each_target(const std::function<void()>& check) {
    if (test_device().is_cuda()) {
      check();
    } else {
      on_each_instruction_set(check);
    }
  }

  static void on_each_target_and_budget(const std::function<void()>& check) {
    on_each_target([&] {
      for (const int threads : {1, 3}) {
        SCOPED_TRACE(fmt::format("{} threads", threads));
        set_thread_budget(threads);
        if (threads == 1 || test_device().is_cpu()) check();
      }
    });
  }

  static void expect_same_as_f64(const Function& function, const Tensors& inputs,
                                 double atol = 1e-5) {
    const Tensors expected = differentiate(function, inputs, DType::f64);
    on_each_target_and_budget([&] {
      const Tensors actual = differentiate(function, inputs, {DType::f32, test_device()});
      for (size_t i = 0; i < actual.size(); ++i) {
        EXPECT_TRUE(close(actual[i], expected[i], 1e-5, atol))
            << (i == 0 ? "the value" : fmt::format("gradient {}", i - 1)) << " for "
            << to_string(inputs[0].shape());
      }
    });
  }

  static void expect_attention_as_f64(int64_t queries, int64_t keys,
                                      const AttentionOptions& options) {
    SCOPED_TRACE(fmt::format("{} queries and {} keys", queries, keys));
    // Time lies outside heads in the keys' memory, as it does after a projection.
    expect_same_as_f64(
        [&](const Tensors& in) { return attention(in[0], in[1].transpose(1, 2), in[2], options); },
        {randn({2, 2, queries, 9}), randn({2, keys, 2, 9}), randn({2, 2, keys, 5})});
  }

 private:
  int budget_ = thread_budget();
};

TEST_F(DeviceKernels, F32IsFusedAndF64IsNot) {
  EXPECT_NE(backend(test_device()).fused(DType::f32), nullptr);
  EXPECT_EQ(backend({}).fused(DType::f64), nullptr) << "f64 is the reference in this file";
}

// Widths below, at and past whole vectors; the largest shape is enough work for three threads.
const std::vector<Shape> row_shapes{{3, 1}, {2, 5}, {33, 16}, {5, 67}, {2, 2051}, {331, 301}};

TEST_F(DeviceKernels, LayerNormMatchesItsFallback) {
  for (const Shape& shape : row_shapes) {
    expect_same_as_f64([](const Tensors& in) { return layer_norm(in[0], in[1], in[2], 0.01); },
                       {randn(shape) + 1, randn({shape[1]}), randn({shape[1]})}, 3e-5);
  }
}

TEST_F(DeviceKernels, LayerNormKeepsItsPrecisionFarFromZero) {
  expect_same_as_f64([](const Tensors& in) { return layer_norm(in[0]); }, {randn({3, 67}) + 1000},
                     2e-4);
}

TEST_F(DeviceKernels, RmsNormMatchesItsFallback) {
  for (const Shape& shape : row_shapes) {
    expect_same_as_f64([](const Tensors& in) { return rms_norm(in[0], in[1], 0.01); },
                       {randn(shape) + 1, randn({shape[1]})}, 3e-5);
  }
}

TEST_F(DeviceKernels, CrossEntropyMatchesItsFallbackWithIgnoredTargets) {
  for (const Shape& shape : row_shapes) {
    const Tensor targets = randint(0, shape[1], {shape[0]});
    targets.slice(0, 1, INT64_MAX, 3).copy_(ignore_index);
    for (const Reduce reduce : {Reduce::mean, Reduce::none}) {
      expect_same_as_f64(
          [&](const Tensors& in) {
            return cross_entropy(in[0], targets.to(in[0].device()), reduce);
          },
          {3 * randn(shape)});
    }
  }
}

TEST_F(DeviceKernels, CrossEntropyTakesLogitsWhoseExpOverflowsOrIsZero) {
  const Tensor logits = tensor({120.F, 118.F, -INFINITY, -120.F, -119.F, -3e38F}, {2, 3});
  expect_same_as_f64(
      [](const Tensors& in) { return cross_entropy(in[0], tensor({1, 0}).to(in[0].device())); },
      {logits});
}

TEST_F(DeviceKernels, AttentionMatchesItsFallback) {
  expect_attention_as_f64(1, 1, {});
  expect_attention_as_f64(67, 5, {});
  expect_attention_as_f64(70, 131, {.scale = 0.5});
}

TEST_F(DeviceKernels, CausalAttentionMatchesItsFallbackAcrossBlocksOfQueries) {
  for (const int64_t length : {1, 63, 64, 65, 131}) {
    expect_attention_as_f64(length, length, {.causal = true});
  }
}

TEST_F(DeviceKernels, CausalAttentionMatchesItsFallbackWithFewerQueriesThanKeys) {
  expect_attention_as_f64(1, 70, {.causal = true});
  expect_attention_as_f64(67, 131, {.causal = true});
}

TEST_F(DeviceKernels, AttentionInAWindowMatchesItsFallback) {
  for (const int64_t window : {1, 7, 40, 131}) {
    expect_attention_as_f64(131, 131, {.causal = true, .window = window});
  }
  expect_attention_as_f64(1, 70, {.causal = true, .window = 9});
  expect_attention_as_f64(67, 131, {.causal = true, .dropout = 0.25, .window = 35});
}

TEST(DeviceAttention, WindowHoldsThatManyKeys) {
  const Tensor alike = zeros({1, 1, 4, 1}).to(test_device());
  const Tensor values = tensor({1.F, 3.F, 7.F, 15.F}).view({1, 1, 4, 1}).to(test_device());
  EXPECT_TRUE(close(attention(alike, alike, values, {.causal = true, .window = 2}).flatten(),
                    tensor({1.F, 2.F, 5.F, 11.F})));
  EXPECT_ERROR(attention(alike, alike, values, {.window = 2}), InputError, "needs causal");
}

TEST_F(DeviceKernels, AttentionDropsTheSameWeightsAsItsFallback) {
  expect_attention_as_f64(5, 7, {.dropout = 0.5});
  expect_attention_as_f64(5, 7, {.dropout = 1});
  expect_attention_as_f64(67, 131, {.causal = true, .dropout = 0.25});
}

TEST_F(DeviceKernels, PackedAttentionIsThatOfEachSequenceAlone) {
  const std::vector<int64_t> lengths{3, 67, 67, 1, 9};
  const Tensors inputs{randn({1, 4, 147, 9}), randn({1, 2, 147, 9}), randn({1, 2, 147, 5})};
  for (const bool causal : {false, true}) {
    const auto packed = [&](const Tensors& in) {
      return attention(in[0], in[1], in[2], {.causal = causal, .lengths = lengths});
    };
    const auto apart = [&](const Tensors& in) {
      Tensors parts;
      for (int64_t start = 0; const int64_t length : lengths) {
        const auto part = [&](const Tensor& x) { return x.narrow(2, start, length); };
        parts.push_back(attention(part(in[0]), part(in[1]), part(in[2]), {.causal = causal}));
        start += length;
      }
      return cat(parts, 2);
    };
    const Tensors expected = differentiate(apart, inputs, DType::f64);
    for (size_t i = 0; const Tensor& actual : differentiate(packed, inputs, DType::f64)) {
      EXPECT_TRUE(close(actual, expected[i++], 1e-12, 1e-12));
    }
    expect_same_as_f64(packed, inputs);
  }
}

TEST_F(DeviceKernels, PackedAttentionRefusesLengthsThatDoNotFillTheRow) {
  const Tensor x = randn({1, 1, 5, 2}, test_device());
  for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{2, 2}, {5, 0}, {6, -1}}) {
    EXPECT_ERROR(attention(x, x, x, {.lengths = lengths}), ShapeError, "one row of sequences");
  }
}

TEST_F(DeviceKernels, AttentionTakesKeysThatHeadsShare) {
  const auto shared = [](const Tensors& in) {
    const Tensor memory = in[1].expand({2, 3, 7, 1});
    return attention(in[0], memory, memory, {.causal = true});
  };
  expect_same_as_f64(shared, {randn({2, 3, 5, 1}), randn({2, 1, 7, 1})});
}

// Whole and ragged tiles, several runs of terms, and more than one block each way. Small integers
// add up exactly in any order.
TEST_F(DeviceKernels, MatmulIsExactAtEveryEdgeOfItsTilesAndBlocks) {
  const std::vector<Shape> sizes{{32, 32, 32},    {33, 129, 49},  {47, 45, 81},   {800, 35, 33},
                                 {259, 391, 35},  {13, 256, 389}, {7, 1541, 197}, {403, 257, 50},
                                 {200, 530, 131}, {1, 520, 77}};
  if (test_device().is_cuda()) GTEST_SKIP() << "these are the edges of the CPU's kernel";
  for (const Shape& size : sizes) {
    const auto integers = [](const Shape& shape) { return randint(-4, 5, shape).to(DType::f32); };
    const Tensor a = integers({size[0], size[1]});
    const Tensor b = integers({size[1], size[2]});
    const Tensor bias = integers({size[2]});
    const Tensor product = matmul(a.to(DType::f64), b.to(DType::f64)).to(DType::f32);
    const auto by_columns = [](const Tensor& x) { return x.transpose().clone().transpose(); };
    on_each_target_and_budget([&] {
      SCOPED_TRACE(to_string(size));
      EXPECT_TRUE(same_bits(matmul(a, b), product));
      EXPECT_TRUE(same_bits(matmul(a, by_columns(b)), product));
      EXPECT_TRUE(same_bits(affine(by_columns(a), by_columns(b), bias), product + bias));
      // Into the middle of a larger matrix, whose border must stay as it is.
      const Tensor frame = ones({size[0] + 2, size[2] + 2});
      const Tensor expected = frame.clone();
      const auto middle = [](const Tensor& x) { return x.slice(0, 1, -1).slice(1, 1, -1); };
      middle(expected) += 2 * product;
      backend({}).matmul(middle(frame), by_columns(a), b, true);
      backend({}).matmul(middle(frame), a, by_columns(b), true);
      EXPECT_TRUE(same_bits(frame, expected));
    });
  }
}

TEST_F(DeviceKernels, AttentionWithWideHeadsMatchesItsFallback) {
  const Shape shape{1, 2, 100, 40};
  expect_same_as_f64(
      [](const Tensors& in) { return attention(in[0], in[1], in[2], {.causal = true}); },
      {randn(shape), randn(shape), randn(shape)});
}

TEST_F(DeviceKernels, CausalAttentionMatchesItsFallbackWithWideBlocks) {
  expect_attention_as_f64(70, 515, {.causal = true});
}

TEST_F(DeviceKernels, RotationTurnsEachPairByItsAngle) {
  const Tensor x = on_device(tensor({1.F, 2.F, 3.F, 4.F}, {1, 1, 1, 4}));
  EXPECT_TRUE(same_bits(
      rotate_pairs(x, on_device(tensor({0.F, 1.F}, {1, 2})), on_device(tensor({1.F, 0.F}, {1, 2})))
          .flatten(),
      tensor({-3.F, 2.F, 1.F, 4.F})));
  EXPECT_ERROR(rotate_pairs(x, x[0][0], x[0][0]), ShapeError, "(time, features / 2)");
  const Tensor angles = randn({5, 19});
  expect_same_as_f64(
      [&](const Tensors& in) {
        const Tensor here = angles.to(in[0].options());
        return rotate_pairs(in[0], cos(here), sin(here));
      },
      {randn({2, 5, 3, 38})});
}

TEST_F(DeviceKernels, FusedStepsMatchTheStepsThatTheyReplace) {
  const auto expect_same = [](const Function& fused, const Function& composed,
                              const Tensors& inputs) {
    const Tensors expected = differentiate(composed, inputs, DType::f64);
    for (size_t i = 0; const Tensor& actual : differentiate(fused, inputs, test_device())) {
      EXPECT_TRUE(close(actual, expected[i++], 1e-5, 1e-5));
    }
  };
  expect_same([](const Tensors& in) { return swiglu(in[0], in[1]); },
              [](const Tensors& in) { return silu(in[0]) * in[1]; },
              {randn({3, 19}), randn({3, 19})});
  expect_same([](const Tensors& in) { return add_linear(in[0].transpose(), in[1], in[2]); },
              [](const Tensors& in) { return in[0].transpose() + linear(in[1], in[2]); },
              {randn({2, 19, 7}), randn({2, 7, 5}), randn({19, 5})});
  EXPECT_ERROR(add_linear(ones({2}), ones({3, 4}), ones({2, 4})), ShapeError, "the start (2");
}

// Several bands down and across, images that straddle them, and windows that reach past the
// padding.
TEST_F(DeviceKernels, ConvolutionMatchesItsFallbackAcrossBands) {
  const std::vector<ConvOptions> all{{.padding = 1},
                                     {.stride = {2, 3}, .padding = {0, 4}, .groups = 2},
                                     {.padding = {5, 0}, .dilation = {2, 3}}};
  for (const ConvOptions& options : all) {
    expect_same_as_f64([&](const Tensors& in) { return conv2d(in[0], in[1], {}, options); },
                       {randn({3, 12, 23, 47}) / 8, randn({4, 12 / options.groups, 3, 4})}, 1e-4);
  }
}

TEST_F(DeviceKernels, BatchNormMatchesItsFallbackFarFromZero) {
  for (const Shape& shape : {Shape{1, 2, 16}, Shape{3, 5, 7, 9}, Shape{2, 3, 2051}}) {
    expect_same_as_f64([](const Tensors& in) { return batch_norm(in[0], in[1], in[2], 0.01); },
                       {randn(shape) + 100, randn({shape[1]}), randn({shape[1]})}, 5e-4);
  }
}

TEST_F(DeviceKernels, MaxPoolingChoosesAmongEqualPixelsAsItsFallbackDoes) {
  const Tensor images = randint(0, 4, {2, 3, 9, 7}).to(DType::f32);
  expect_same_as_f64([](const Tensors& in) { return max_pool2d(in[0], 2); }, {images});
  expect_same_as_f64(
      [](const Tensors& in) {
        return max_pool2d(in[0].transpose(), {3, 2}, {.stride = {2, 1}, .padding = 1});
      },
      {images});
  expect_same_as_f64([](const Tensors& in) { return max_pool1d(in[0].flatten(2), 4); }, {images});
  const Tensor spoiled = on_device(tensor({NAN, 1.F, 1.F, NAN, 1.F, 2.F}, {1, 1, 6}));
  EXPECT_TRUE(same_bits(isnan(max_pool1d(spoiled, 2)).flatten(), tensor({true, true, false})));
}

TEST_F(DeviceKernels, FusedKernelsPassNaNOn) {
  const Tensor x = randn({1, 1, 2, 19}, test_device());
  x[0][0][1][17].copy_(NAN);
  const auto spoiled_rows = [](const Tensor& y) { return any(isnan(y.reshape({2, -1})), 1); };
  const Tensor second = tensor({false, true});
  on_each_target([&] {
    EXPECT_TRUE(same_bits(spoiled_rows(layer_norm(x)), second));
    EXPECT_TRUE(same_bits(spoiled_rows(rms_norm(x)), second));
    EXPECT_TRUE(same_bits(spoiled_rows(attention(x, ones_like(x), ones_like(x))), second));
    EXPECT_TRUE(
        same_bits(isnan(cross_entropy(x[0][0], on_device(tensor({0, 0})), Reduce::none)), second));
    EXPECT_TRUE(std::isnan(optim::sum_of_squares(x).item()));
  });
}

TEST_F(DeviceKernels, AdamWMatchesItsFallback) {
  for (const Shape& shape : row_shapes) {
    const Tensor start = randn(shape);
    const Tensor grads = randn({3, shape[1], shape[0]}).transpose();
    const auto train = [&](TensorOptions options) {
      const Tensor with_gaps = empty({shape[0], shape[1] + 3}, options).narrow(1, 1, shape[1]);
      optim::Optimizer optimizer({with_gaps.copy_(start)}, optim::AdamW{.lr = 0.1, .eps = 1e-3});
      for (const Tensor& grad : unbind(grads)) {
        with_gaps.set_grad(grad.to(options));
        optimizer.step(0.5);
      }
      return with_gaps;
    };
    const Tensor expected = train(DType::f64);
    on_each_target_and_budget([&] { EXPECT_TRUE(close(train(test_device()), expected)); });
  }
}

TEST_F(DeviceKernels, SumOfSquaresMatchesItsFallbackWithTheSameBitsInAnyLayout) {
  for (const Shape& shape : row_shapes) {
    const Tensor x = randn(shape, test_device());
    const Tensor expected = optim::sum_of_squares(x.to_host(DType::f64));
    on_each_target_and_budget([&] {
      const Tensor actual = optim::sum_of_squares(x);
      EXPECT_TRUE(close(actual, expected, 1e-6, 0));
      EXPECT_TRUE(same_bits(optim::sum_of_squares(x.transpose().clone().transpose()), actual));
      EXPECT_TRUE(same_bits(optim::sum_of_squares(cat({x, x}, 1).slice(1, shape[1])), actual));
    });
  }
}

TEST_F(DeviceKernels, ReductionsMatchDoublePrecisionAcrossTiles) {
  const Tensor x = randn({3, 67, 521}, test_device());
  for (const int dim : {0, 1, 2}) {
    expect_same_as_f64([&](const Tensors& in) { return sum(in[0], dim); }, {x}, 2e-5);
    expect_same_as_f64([&](const Tensors& in) { return max(in[0], dim); }, {x});
    EXPECT_TRUE(same_bits(gather(x, dim, argmin(x, dim, true)), min(x, dim, true)));
  }
}

TEST_F(DeviceKernels, LongSumsDoNotDrift) {
  const Tensor tenths = full({1'000'003, 2}, 0.1, test_device());
  on_each_target([&] {
    EXPECT_TRUE(close(sum(tenths), full({}, 200'000.6)));
    EXPECT_TRUE(close(sum(tenths, 0), full({2}, 100'000.3)));
  });
}

TEST_F(DeviceKernels, MatmulMatchesDoublePrecisionHoweverThreadsShareIt) {
  for (const int64_t batch : {1, 5}) {
    expect_same_as_f64([](const Tensors& in) { return matmul(in[0], in[1].transpose()); },
                       {randn({batch, 67, 71}), randn({batch, 69, 71})}, 3e-5);
  }
}

TEST_F(DeviceKernels, ElementwiseBitsDependOnNeitherPositionNorThreads) {
  const Tensor x = 3 * randn({100'003}, test_device());
  const auto chain = [](const Tensor& t) {
    return gelu(t) + gelu_tanh(t) * silu(t) + softplus(t) * sin(t) - tanh(t) / sigmoid(t);
  };
  const auto value_and_gradient = [&](const Tensor& input) {
    const Tensor leaf = input.detach().requires_grad_();
    const Tensor y = chain(leaf);
    sum(y).backward();
    return stack({y.detach(), leaf.grad()});
  };
  on_each_target([&] {
    set_thread_budget(1);
    const Tensor expected = value_and_gradient(x);
    for (int64_t first = 0; first < 300; first += 3) {  // Fewer elements than a vector holds.
      ASSERT_TRUE(
          same_bits(value_and_gradient(x.narrow(0, first, 3)), expected.narrow(1, first, 3)));
    }
    set_thread_budget(3);
    EXPECT_TRUE(same_bits(value_and_gradient(x), expected));
  });
}

TEST_F(DeviceKernels, RandomNumbersDependOnNeitherTargetNorThreads) {
  const auto draw = [](const auto& distribution, Device device = {}) {
    const UseRandomKey key(5);
    return distribution({30'011}, device);
  };
  const Tensor uniform = draw(rand);
  const Tensor normal = draw(randn);
  on_each_target_and_budget([&] {
    EXPECT_TRUE(same_bits(draw(rand, test_device()), uniform));
    const Tensor drawn = draw(randn, test_device());
    EXPECT_TRUE(test_device().is_cpu() ? same_bits(drawn, normal) : close(drawn, normal));
  });
}

/// Both signs of: 0, infinity, NaN, the edges of the functions' ranges, and all other magnitudes.
Tensor awkward_numbers() {
  constexpr float pi = std::numbers::pi_v<float>;
  const Tensor small = tensor({0.F, 0x1p-149F, 0x1p-126F, 0.4F, 1 - 0x1p-24F, 1.F, pi / 2, pi});
  const Tensor large = tensor({87.3F, 88.7F, 88.8F, 103.F, 105.F, 524287.F, 524289.F, 8388607.5F});
  const Tensor extreme = tensor({0x1p31F, 0x1.FFFFFEp127F, INFINITY, NAN});
  const Tensor magnitudes = exp(arange(-4120, 3540).to(DType::f64) / 40).to(DType::f32);
  const Tensor positive = cat({small, large, extreme, magnitudes, arange(2000) / 19});
  return cat({positive, -positive});
}

TEST_F(DeviceKernels, VectorFunctionsAreAccurateForEveryKindOfFloat) {
  struct Case {
    const char* name;
    Tensor (*function)(const Tensor&);
    double atol = 3e-45;  // Two of the smallest steps.
  };
  const std::vector<Case> cases{{"exp", exp},
                                {"log", log},
                                {"log1p", log1p},
                                {"tanh", tanh},
                                {"erf", erf},
                                {"sin", sin, 2e-7},
                                {"cos", cos, 2e-7},
                                {"sqrt", sqrt},
                                {"rsqrt", rsqrt},
                                {"floor", floor, 0},
                                {"sign", sign, 0},
                                {"relu", relu, 0},
                                {"softplus", softplus},
                                {"gelu", gelu, 5e-7},
                                {"sigmoid", sigmoid, 1e-38},
                                {"silu", silu, 1e-36},
                                {"gelu_tanh", gelu_tanh, 2e-7}};
  const Tensor x = awkward_numbers();
  for (const Case& tested : cases) {
    SCOPED_TRACE(tested.name);
    const Tensor expected = tested.function(x.to(DType::f64)).to(DType::f32);
    const Tensor undefined = isnan(expected);
    on_each_target([&] {
      const Tensor actual = tested.function(on_device(x)).to(Device{});
      EXPECT_TRUE(same_bits(isnan(actual), undefined));
      EXPECT_TRUE(close(masked_fill(actual, undefined, 0), masked_fill(expected, undefined, 0),
                        1e-6, tested.atol));
    });
  }
}

TEST_F(DeviceKernels, ActivationGradientsStayFiniteFarFromZero) {
  const Tensor far = tensor({-3e38F, -1e20F, -1e4F, -90.F, 90.F, 1e4F, 1e20F, 3e38F});
  for (const auto activation : {tanh, sigmoid, silu, softplus, gelu, gelu_tanh}) {
    expect_same_as_f64([&](const Tensors& in) { return activation(in[0]); }, {far});
  }
}

}  // namespace
}  // namespace troupe::test
