// The real cuDNN judges the plug-in's descriptors. Given a GPU's properties, it needs no GPU for
// that.

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include "cudnn_plan.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::test {
namespace {

/// Made up, after an H100.
gpu::CudnnDescriptor device_profile() {
  const nlohmann::json profile{{"deviceVer", 900},
                               {"multiProcessorCount", 132},
                               {"warpSize", 32},
                               {"maxSharedMemoryPerBlock", 48 << 10},
                               {"maxSharedMemoryPerBlockOptin", 227 << 10},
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
                               {"deviceName", "NVIDIA H100"}};
  return gpu::CudnnDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
      .set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, profile.dump())
      .finalize();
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
  const gpu::CudnnDescriptor profile = device_profile();
  const gpu::CudnnTarget target{.profile = &profile};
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

}  // namespace
}  // namespace troupe::test
