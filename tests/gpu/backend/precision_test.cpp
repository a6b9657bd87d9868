// What a GPU does to move fewer bytes: weights that are frozen or rounded once, norms that write
// bf16, and channels last.

#include "gpu/emulator/counts.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/quantize.hpp"
#include "troupe/tensor/rounded_weights.hpp"
#include "troupe/tensor/shared_input.hpp"

namespace troupe::test {
namespace {

class CudaPrecision : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_CUDA(1); }
};

TEST_F(CudaPrecision, BlocksWidenToTheBitsOfTheCpu) {
  for (const DType type : {DType::q8, DType::q4}) {
    const Tensor weights = randn({7, 96});
    const Tensor blocks = quantize(weights, type);
    const Tensor on_gpu = blocks.to(cuda());
    EXPECT_TRUE(same_bits(dequantize(on_gpu), dequantize(blocks)));
    EXPECT_TRUE(same_bits(dequantize(on_gpu.slice(1, 1).slice(0, 2)),
                          dequantize(blocks.slice(1, 1).slice(0, 2))));
    EXPECT_TRUE(same_bits(weight_as(on_gpu, DType::bf16), dequantize(blocks).to(DType::bf16)));
    EXPECT_TRUE(
        same_bits(dequantize(quantize(weights.to(cuda()), type).to(Device{})), dequantize(blocks)));
    const Tensor ids = tensor(std::vector<int64_t>{6, 0, 6});
    EXPECT_TRUE(same_bits(embedding(ids.to(cuda()), on_gpu), embedding(ids, blocks)));
  }
}

TEST_F(CudaPrecision, FrozenWeightActsAsTheValuesThatItStandsFor) {
  for (const DType type : {DType::bf16, DType::f16, DType::q8, DType::q4}) {
    for (const Precision precision : {Precision::fp32, Precision::bf16}) {
      const UsePrecision use(precision);
      const Tensor frozen = frozen_copy(randn({24, 64}, cuda()), type);
      const Tensor x = randn({5, 64}, cuda()).requires_grad_();
      const Tensor got = linear(x, frozen);
      const Tensor expected = linear(x, weight_as(frozen, DType::f32));
      EXPECT_TRUE(same_bits(got, expected)) << to_string(type);
      EXPECT_TRUE(same_bits(autograd::grad(sum(square(got)), {x})[0],
                            autograd::grad(sum(square(expected)), {x})[0]));
    }
  }
}

// cuBLASLt chooses its algorithm by the pitch, which must not depend on how a weight has arrived.
TEST_F(CudaPrecision, FrozenWeightHasNoGapsBetweenItsRows) {
  EXPECT_TRUE(frozen_copy(zeros({4, 512}, cuda()), DType::bf16).is_contiguous());
}

TEST_F(CudaPrecision, WeightIsRoundedOnceForEachChangeAndGraphsSeeTheChange) {
  const UsePrecision bf16(Precision::bf16);
  const Tensor weight = randn({16, 8}, cuda());
  const Tensor x = randn({4, 8}, cuda()).to(DType::bf16);
  const auto expected = [&] { return linear(x, weight.clone()); };
  RoundedWeights rounded({weight}, current_stream(cuda()));
  Tensor replayed;
  std::optional<Graph> graph;
  for (int step = 0; step < 3; ++step) {
    const RoundedWeights::Scope scope(rounded);
    EXPECT_TRUE(same_bits(linear(x, weight), expected()));
    if (is_emulated()) {
      emulator::take_counts();
      linear(x, weight.slice(0, 8));
      EXPECT_EQ(emulator::take_counts().size(), 1);
    }
    if (!graph) graph.emplace(cuda(), [&] { replayed = linear(x, weight); });
    graph->replay();
    EXPECT_TRUE(same_bits(replayed, expected()));
    weight += 1;
    EXPECT_TRUE(same_bits(linear(x, weight), expected())) << "a change within the scope";
  }
}

TEST_F(CudaPrecision, NormForProductsGivesTheRoundedResultAndTheSameGradients) {
  const UsePrecision bf16(Precision::bf16);
  const Tensors leaves{randn({37, 50}, cuda()).requires_grad_(),
                       randn({50}, cuda()).requires_grad_(), randn({50}, cuda()).requires_grad_()};
  const Tensor grad = randn({37, 50}, cuda()).to(DType::bf16);
  const Tensor got = layer_norm(leaves[0], leaves[1], leaves[2], 1e-5, NormUse::products);
  const Tensor expected = layer_norm(leaves[0], leaves[1], leaves[2]).to(DType::bf16);
  EXPECT_TRUE(same_bits(got, expected));
  const Tensors gradients = autograd::grad(sum(got * grad), leaves);
  for (size_t i = 0; const Tensor& wanted : autograd::grad(sum(expected * grad), leaves)) {
    EXPECT_TRUE(close(gradients[i++].to(Device{}), wanted.to(Device{}), 1e-5, 1e-5));
  }
  EXPECT_EQ(rms_norm(randn({2, 4}), {}, 1e-6, NormUse::products).dtype(), DType::f32);
}

TEST_F(CudaPrecision, ProductsOfOneInputAddUpItsGradientAndLeaveTheirCallersAlone) {
  const Tensors operands{randn({6, 8}), randn({8, 8}), randn({6, 8})};
  const auto gradient_on = [&](Device device) {
    const Tensor leaf = operands[0].to(device).detach().requires_grad_();
    const Tensor weight = operands[1].to(device);
    const Tensor grad = operands[2].to(device).clone();
    const Tensor x = shared_input(sin(leaf));
    // The sum's gradient reaches `x` first, and is the caller's own tensor.
    const Tensor y = add_linear(linear(x, weight), x, weight.transpose()) + x;
    autograd::backward({autograd::gradient_edge(y)}, {grad});
    EXPECT_TRUE(same_bits(grad, operands[2]));
    return leaf.grad().to(Device{});
  };
  EXPECT_TRUE(close(gradient_on(cuda()), gradient_on({}), 1e-5, 1e-5));
}

TEST_F(CudaPrecision, ConvolutionWithChannelsLastMatchesTheCpu) {
  const UsePrecision bf16(Precision::bf16);
  const ConvOptions options{.stride = 2, .padding = 1, .groups = 2};
  for (const auto convolve : {conv2d, conv_transpose2d}) {
    const Tensors operands{randn({2, 16, 7, 5}), randn({16, 8, 3, 2}), randn({16})};
    const auto results_on = [&](Device device) {
      Tensors leaves;
      for (const Tensor& x : operands) leaves.push_back(x.to(device).detach().requires_grad_());
      const Tensor out = convolve(leaves[0], leaves[1], leaves[2], options);
      EXPECT_TRUE(out.is_contiguous());
      Tensors results =
          autograd::grad(sum(out * sin(arange(out.numel(), device)).view(out.shape())), leaves);
      results.push_back(out);
      return results;
    };
    const Tensors expected = results_on({});
    for (size_t i = 0; const Tensor& got : results_on(cuda())) {
      EXPECT_TRUE(close(got.to_host(DType::f32), expected[i++].to_host(DType::f32), 0.02, 0.07));
    }
  }
}

}  // namespace
}  // namespace troupe::test
