#include <cstdlib>

#include <gmock/gmock.h>

#include "gpu/emulator/counts.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

struct AttentionCase {
  int64_t batch, heads, key_heads, time;
  AttentionOptions options{.causal = true};
  int64_t features = 16;

  /// The query, the key, the value and the result's gradient, as a model lays them out.
  Tensors random_operands() const {
    Tensors operands;
    for (const int64_t count : {heads, key_heads, key_heads, heads}) {
      operands.push_back(randn({batch, time, count, features}).to(DType::bf16));
    }
    return operands;
  }

  /// The result, and the three gradients.
  Tensors attend(const Tensors& operands) const {
    Tensors leaves;
    for (int i = 0; i < 3; ++i) leaves.push_back(operands[i].detach().requires_grad_());
    const auto heads_of = [&](int i) { return leaves[i].transpose(1, 2); };
    const Tensor out = attention(heads_of(0), heads_of(1), heads_of(2), options).transpose(1, 2);
    Tensors results = autograd::grad(sum(out * operands[3]), leaves);
    results.push_back(out.detach());
    return results;
  }
};

Tensors converted(Tensors tensors, TensorOptions options) {
  for (Tensor& x : tensors) x = x.to(options);
  return tensors;
}

class CudaFusedAttention : public testing::Test {
 protected:
  void SetUp() override {
    REQUIRE_CUDA(1);
    const Tensor x = empty({1, 1, 128, 8}, DType::bf16);
    if (!backend(cuda()).transformer_kernels(DType::bf16)->has_flash_attention({{x, x, x}})) {
      GTEST_SKIP() << "it needs cudnn-frontend";
    }
  }

  /// Gives the launches of a second run, which on a real GPU are not known.
  static emulator::Counts expect_as_on_cpu(const AttentionCase& problem) {
    const Tensors operands = problem.random_operands();
    const Tensors expected = problem.attend(converted(operands, DType::f32));
    const Tensors on_gpu = converted(operands, {DType::bf16, cuda()});
    const Tensors first = problem.attend(on_gpu);
    if (is_emulated()) emulator::take_counts();
    const Tensors second = problem.attend(on_gpu);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(close(first[i].to_host(DType::f32), expected[i], 0.02, 0.04)) << "result " << i;
      EXPECT_TRUE(same_bits(first[i], second[i])) << "result " << i;
    }
    return is_emulated() ? emulator::take_counts() : emulator::Counts();
  }

  static void expect_fused(const AttentionCase& problem, int64_t passes) {
    testing::internal::CaptureStderr();
    emulator::Counts counts = expect_as_on_cpu(problem);
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    if (!is_emulated()) return;
    EXPECT_EQ(counts["fused attention"].launches, 2 * passes);
    EXPECT_EQ(counts["attention"].launches, 0);
  }
};

TEST_F(CudaFusedAttention, TakesGroupedHeadsAndNeedsNoMask) {
  expect_fused({2, 4, 2, 128}, 1);
  expect_fused({1, 2, 2, 128, {.scale = 0.4}, 8}, 1);
}

TEST_F(CudaFusedAttention, HidesTheKeysBeforeAWindow) {
  for (const int64_t window : {1, 2, 50, 128}) {
    expect_fused({1, 2, 1, 128, {.causal = true, .window = window}}, 1);
  }
}

TEST_F(CudaFusedAttention, PadsRowsAndRecordsOfAnyLength) {
  expect_fused({3, 2, 1, 70}, 2);
  expect_fused({1, 2, 1, 256, {.causal = true, .lengths = {128, 128}}}, 1);
  expect_fused({1, 2, 1, 300, {.causal = true, .lengths = {1, 130, 128, 41}}}, 3);
  expect_fused({1, 2, 2, 170, {.causal = true, .lengths = {100, 70}, .window = 9}}, 1);
}

TEST_F(CudaFusedAttention, ReadsRowsThatAreNotAligned) {
  const AttentionCase problem{1, 2, 2, 128};
  const Tensors operands = converted(problem.random_operands(), {DType::bf16, cuda()});
  Tensors shifted;
  for (const Tensor& x : operands) shifted.push_back(cat({x.slice(3, 0, 1), x}, 3).slice(3, 1));
  for (size_t i = 0; const Tensor& expected : problem.attend(operands)) {
    EXPECT_TRUE(close(problem.attend(shifted)[i++].to_host(DType::f32),
                      expected.to_host(DType::f32), 0.01, 0.01));
  }
}

TEST_F(CudaFusedAttention, ReplaysFromAGraphWhoseWarmUpIsItsFirstUse) {
  const AttentionCase problem{1, 2, 1, 170, {.causal = true, .lengths = {100, 70}}};
  const Tensors operands = converted(problem.random_operands(), {DType::bf16, cuda()});
  Tensors replayed;
  const Graph graph(cuda(), [&] { replayed = problem.attend(operands); });
  operands[0].copy_(randn(operands[0].shape()));
  graph.replay();
  for (size_t i = 0; const Tensor& expected : problem.attend(operands)) {
    EXPECT_TRUE(same_bits(replayed[i++], expected));
  }
}

TEST_F(CudaFusedAttention, GivesWayToTroupesKernelsIfItDiffersFromThem) {
  if (!is_emulated()) GTEST_SKIP() << "it needs the emulator's faulty cuDNN";
  ::setenv("TROUPE_EMULATED_FAULTY_ATTENTION", "1", 1);
  testing::internal::CaptureStderr();
  EXPECT_EQ(expect_as_on_cpu({1, 2, 1, 128})["fused attention"].launches, 0);
  EXPECT_EQ(
      expect_as_on_cpu({1, 2, 1, 170, {.causal = true, .lengths = {100, 70}}})["fused attention"]
          .launches,
      0);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("cuDNN's results differ"));
}

TEST_F(CudaFusedAttention, GivesWayIfItsBitsDependOnWhatItsWorkspaceHeld) {
  if (!is_emulated()) GTEST_SKIP() << "it needs the emulator's faulty cuDNN";
  ::setenv("TROUPE_EMULATED_FAULTY_ATTENTION", "2", 1);
  testing::internal::CaptureStderr();
  EXPECT_EQ(expect_as_on_cpu({1, 2, 1, 128})["fused attention"].launches, 0);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("bits vary between runs"));
}

/// On an emulated GPU of 4 MiB, a workspace holds eight heads of 128 by 128 scores.
class CudaFusedAttentionInLittleMemory : public CudaFusedAttention {
 protected:
  CudaFusedAttentionInLittleMemory() { ::setenv("TROUPE_EMULATED_MEMORY", "4194304", 1); }
  void SetUp() override {
    CudaFusedAttention::SetUp();
    ::unsetenv("TROUPE_EMULATED_MEMORY");
    if (!is_emulated()) GTEST_SKIP() << "it needs the emulator's small GPU";
  }
};

TEST_F(CudaFusedAttentionInLittleMemory, SplitsABackwardPassByRecordsAndGroupsOfHeads) {
  for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{128, 128}, {100, 70}}) {
    const AttentionCase problem{
        1, 12, 3, lengths[0] + lengths[1], {.causal = true, .lengths = lengths}, 8};
    emulator::Counts counts = expect_as_on_cpu(problem);
    EXPECT_EQ(counts["fused attention"].launches, 1 + 2 * 2);
    EXPECT_EQ(counts["attention"].launches, 0);
  }
}

TEST_F(CudaFusedAttentionInLittleMemory, SaysSoIfOneGroupOfHeadsIsTooLarge) {
  testing::internal::CaptureStderr();
  EXPECT_EQ(expect_as_on_cpu({1, 3, 1, 256, {.causal = true}, 8})["fused attention"].launches, 1);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("too much memory"));
}

}  // namespace
}  // namespace troupe::test
