#include "troupe/tensor/quantize.hpp"

#include <cmath>

#include "support/expect.hpp"
#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

class Quantize : public testing::TestWithParam<DType> {
 protected:
  UseRandomKey key{7};
  DType type = GetParam();
};

INSTANTIATE_TEST_SUITE_P(Blocks, Quantize, testing::Values(DType::q8, DType::q4),
                         [](const auto& test) { return std::string(to_string(test.param)); });

// On normal weights, 16 even steps up to the largest weight lose 0.0074 of the variance.
TEST_P(Quantize, LosesLittleOfTheVariance) {
  const Tensor weights = randn({64, 256}) * 0.02;
  const Tensor blocks = quantize(weights, type);
  EXPECT_EQ(blocks.shape(), (Shape{64, 8}));
  const Tensor lost = sum(square(dequantize(blocks) - weights)) / sum(square(weights));
  EXPECT_LT(lost.item(), type == DType::q8 ? 3.2e-5 : 0.0057);
}

TEST_P(Quantize, GivesTheSameBitsOnEveryMachine) {
  std::vector<float> values(4096);
  for (uint32_t state = 1; float& value : values) {
    state = state * 1664525 + 1013904223;
    value = std::ldexp(static_cast<float>(static_cast<int>(state >> 16) - 32768),
                       -18 - static_cast<int>(state >> 8 & 3));
  }
  EXPECT_EQ(Checksum().add(quantize(tensor(values), type)).text(),
            type == DType::q8 ? "6e3e84cf18b95566" : "3bd238185db7f1c0");
}

TEST_P(Quantize, LeavesItsOwnResultsAsTheyAre) {
  const Tensor sizes = pow(10, arange(-9, 6)).to(DType::f32).view({-1, 1, 1});
  for (const Tensor& weights : {randn({40, 64}), pow(randn({40, 64}), 5) / 1e4, rand({40, 64}),
                                randint(-1, 2, {40, 64}).to(DType::f32), ones({1, 64})}) {
    const Tensor once = dequantize(quantize(weights * sizes, type));
    EXPECT_TRUE(equal(dequantize(quantize(once, type)), once));
  }
  EXPECT_TRUE(equal(dequantize(quantize(zeros({32}), type)), zeros({32})));
}

TEST_P(Quantize, ReadsEveryTypeAndLayout) {
  for (const DType stored : {DType::bf16, DType::f16}) {
    const Tensor weights = randn({64, 3}).to(stored).transpose();
    EXPECT_TRUE(same_bits(dequantize(quantize(weights, type)),
                          dequantize(quantize(weights.to(DType::f32), type))));
  }
}

TEST_P(Quantize, BlocksAreCopiedAndLookedUp) {
  const Tensor blocks = quantize(randn({5, 96}), type);
  const Tensor weights = dequantize(blocks);
  EXPECT_TRUE(same_bits(dequantize(blocks.slice(1, 1).slice(0, 1, 5, 2).clone()),
                        weights.slice(1, 32).slice(0, 1, 5, 2)));
  const Tensor ids = tensor({4, 0, 4, 2}, {2, 2});
  EXPECT_TRUE(same_bits(embedding(ids, blocks), embedding(ids, weights)));
  EXPECT_ERROR(embedding(tensor({5}), blocks), ShapeError, "outside [0, 5)");
  EXPECT_EQ(to_string(blocks), fmt::format("{}(5, 3)", type));
}

TEST_P(Quantize, OtherOperationsAreRefused) {
  const Tensor blocks = quantize(ones({2, 64}), type);
  EXPECT_ERROR(blocks + 1, TypeError, "dequantize");
  EXPECT_ERROR(blocks *= 2, TypeError, "dequantize");
  EXPECT_ERROR(blocks.copy_(0), TypeError, "quantize");
  EXPECT_ERROR(blocks.to(DType::f32), TypeError, "dequantize");
  EXPECT_ERROR(ones({2, 2}).to(type), TypeError, "quantize");
  EXPECT_ERROR(sum(blocks), TypeError, "dequantize");
  EXPECT_ERROR(argmax(blocks, 0), TypeError, "dequantize");
  EXPECT_ERROR(cat({blocks, blocks}), TypeError, "dequantize");
  EXPECT_ERROR(index_select(blocks, 0, tensor({0})), TypeError, "dequantize");
  EXPECT_THROW(softmax(blocks, 0), TypeError);
  EXPECT_THROW(blocks.requires_grad_(), TypeError);
}

TEST_P(Quantize, UnfitWeightsAreRefused) {
  for (const float value : {NAN, INFINITY, -1e7F}) {
    const Tensor weights = ones({2, 64});
    weights[1][40].copy_(value);
    EXPECT_ERROR(quantize(weights, type), InputError, fmt::format("a weight is {}", value));
  }
  EXPECT_ERROR(quantize(ones({2, 48}), type), ShapeError, "blocks of 32");
  EXPECT_ERROR(quantize(arange(32), type), TypeError, "not floating point");
  EXPECT_ERROR(quantize(ones({32}), DType::bf16), TypeError, "use q8 or q4");
  EXPECT_ERROR(dequantize(ones({32})), TypeError, "not quantized");
}

}  // namespace
}  // namespace troupe::test
