// The real cuDNN judges the plug-in's descriptors. Given a GPU's properties, it needs no GPU for
// that.

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include "attention/plan.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::test {
namespace {

/// Made up, after a GPU of that compute capability.
std::string device_profile(int architecture = 90) {
  const std::map<int, int> shared_kibibytes{{80, 163}, {89, 99}, {90, 227}, {100, 227}};
  const nlohmann::json profile{
      {"deviceVer", architecture * 10},
      {"multiProcessorCount", 132},
      {"warpSize", 32},
      {"maxSharedMemoryPerBlock", 48 << 10},
      {"maxSharedMemoryPerBlockOptin", shared_kibibytes.at(architecture) << 10},
      {"reservedSharedMemoryPerBlock", 1024},
      {"maxRegistersPerSM", 65536},
      {"maxCtasPerSM", 32},
      {"maxThreadsPerBlock", 1024},
      {"maxThreadsPerSM", 2048},
      {"regsPerBlock", 65536},
      {"maxGridSize", {INT32_MAX, 65535, 65535}},
      {"maxBlockSize", {1024, 1024, 64}},
      {"totalGlobalMem", int64_t{80} << 30},
      {"pciDeviceId", 0},
      {"isTccDriver", 0},
      {"supportCoopLaunch", 1},
      {"smClockRateKHz", 1'980'000},
      {"memClockRateKHz", 2'619'000},
      {"l2CacheSize", 50 << 20},
      {"cudaDeviceId", 0},
      {"driverVer", 13000},
      {"deviceName", "NVIDIA GPU"}};
  return profile.dump();
}

struct Problem {
  const char* name;
  Shape input, weight, output;
  Window window;

  ConvolutionArgs args(DType dtype, ConvolutionArgs::Part wanted) const {
    return {{empty(input, dtype), empty(weight, dtype), empty(output, dtype)},
            wanted,
            window,
            input[1] / weight[1]};
  }
};

const std::vector<Problem> problems{
    {"same size", {8, 16, 28, 28}, {32, 16, 3, 3}, {8, 32, 28, 28}, {{{3, 1, 1}, {3, 1, 1}}}},
    {"one channel", {2, 1, 8, 12}, {3, 1, 3, 3}, {2, 3, 8, 12}, {{{3, 1, 1}, {3, 1, 1}}}},
    {"a signal", {33, 16, 1, 30}, {20, 16, 1, 5}, {33, 20, 1, 26}, {{{1}, {5}}}},
    {"uneven", {2, 8, 11, 14}, {8, 8, 2, 3}, {2, 8, 4, 8}, {{{2, 3, 1, 2}, {3, 2, 2, 1}}}},
    {"groups", {4, 24, 9, 9}, {48, 8, 3, 3}, {4, 48, 7, 7}, {{{3}, {3}}}},
    {"depthwise", {4, 16, 9, 9}, {16, 1, 3, 3}, {4, 16, 9, 9}, {{{3, 1, 1}, {3, 1, 1}}}},
    {"pointwise", {4, 16, 9, 9}, {32, 16, 1, 1}, {4, 32, 9, 9}, {{{1}, {1}}}},
};

constexpr std::array passes{ConvolutionArgs::output, ConvolutionArgs::input,
                            ConvolutionArgs::weight};

TEST(RealCudnn, AcceptsEveryPassAndHasADeterministicEngineForIt) {
#ifdef __SANITIZE_ADDRESS__
  // Without a GPU, cuDNN leaks in libraries that it loads, and unloads one before a suppression
  // could name it. The emulated tests check this code of ours for leaks.
  const __lsan::ScopedDisabler inside_cudnn;
#endif
  const std::string profile = device_profile();
  const gpu::CudnnTarget target{.profile = profile};
  for (const Problem& problem : problems) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      for (const ConvolutionArgs::Part wanted : passes) {
        SCOPED_TRACE(
            fmt::format("{} in {}, part {}", problem.name, dtype, static_cast<int>(wanted)));
        EXPECT_NO_THROW(gpu::plan_convolution(
            gpu::describe_convolution(problem.args(dtype, wanted), target), dtype, target));
      }
    }
  }
}

TEST(RealCudnn, HasADeterministicEngineForEveryPassWithChannelsLast) {
  const std::string profile = device_profile();
  const gpu::CudnnTarget target{.profile = profile};
  for (const Problem& problem : problems) {
    for (const ConvolutionArgs::Part wanted : passes) {
      SCOPED_TRACE(fmt::format("{}, part {}", problem.name, static_cast<int>(wanted)));
      ConvolutionArgs args = problem.args(DType::bf16, wanted);
      args.channels_last = true;
      EXPECT_NO_THROW(
          gpu::plan_convolution(gpu::describe_convolution(args, target), DType::bf16, target));
    }
  }
}

TEST(RealCudnn, RefusesAnOutputOfTheWrongSize) {
  for (Problem problem : problems) {
    ++problem.output[3];
    for (const ConvolutionArgs::Part wanted : passes) {
      EXPECT_ERROR(gpu::describe_convolution(problem.args(DType::f32, wanted), {}), Error,
                   "CUDNN_STATUS_BAD_PARAM")
          << problem.name << ", part " << static_cast<int>(wanted);
    }
  }
}

struct AttentionProblem {
  const char* name;
  int64_t batch, heads, key_heads, time, features;
  bool causal, padded;
  int64_t window = 0;

  gpu::AttentionPass pass(bool backward) const {
    const auto with = [&](int64_t count) {
      if (padded) return empty({batch, count, time, features}, DType::bf16);
      return empty({batch, time, count, features}, DType::bf16).transpose(1, 2);
    };
    const Tensor query = with(heads);
    const Tensor key = with(key_heads);
    gpu::AttentionPass pass{{padded ? empty({batch, 1, 1, 1}, DType::i32) : Tensor(),
                             empty({batch, heads, time, 1}), query, key, key, query},
                            causal,
                            window,
                            0.125};
    if (backward)
      std::ranges::copy(Tensors{query, query, key, key},
                        &pass.operands[gpu::AttentionPass::grad_out]);
    return pass;
  }
};

const std::vector<AttentionProblem> attention_problems{
    {"Llama-3.2-1B", 4, 32, 8, 2048, 64, true, false},
    {"uneven records", 2, 16, 8, 512, 128, true, true},
    {"a window", 1, 4, 1, 1024, 96, true, false, 300},
    {"uneven records with a window", 4, 6, 6, 128, 64, true, true, 50},
    {"an encoder", 3, 12, 12, 256, 64, false, false},
};

class RealCudnnOn : public testing::TestWithParam<int> {};

TEST_P(RealCudnnOn, HasADeterministicPlanForEveryKindOfAttention) {
  if (!gpu::AttentionPlan::is_available()) GTEST_SKIP() << "it needs cudnn-frontend";
  ASSERT_NE(::dlopen(STAND_IN_DRIVER, RTLD_NOW), nullptr);  // cuDNN then finds it by its name.
  const std::string profile = device_profile(GetParam());
  for (const AttentionProblem& problem : attention_problems) {
    for (const bool backward : {false, true}) {
      SCOPED_TRACE(fmt::format("{}, {}", problem.name, backward ? "backward" : "forward"));
      EXPECT_NO_THROW(gpu::AttentionPlan(problem.pass(backward),
                                         {.profile = profile, .architecture = GetParam()}));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Sm, RealCudnnOn, testing::Values(80, 89, 90, 100),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace troupe::test
