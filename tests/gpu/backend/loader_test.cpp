// Each test here looks at a fresh process, in which nothing has loaded the plug-in yet.

#include <fstream>
#include <map>
#include <thread>

#include <gtest/gtest.h>

#include "support/devices.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe::test {
namespace {

/// Expects `report`, in a new process with these variables, to return or throw a matching text.
void expect_in_fresh_process(const std::map<std::string, std::string>& variables,
                             const std::function<std::string()>& report,
                             const std::string& pattern) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto child = [&] {
    for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
    try {
      fmt::print(stderr, "{}", report());
    } catch (const InputError& error) {
      fmt::print(stderr, "refused: {}", error.what());
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), pattern);
}

std::string use_gpu() { return to_string(ones({1}, cuda())); }

std::string loaded_libraries() {
  std::ifstream maps("/proc/self/maps");
  const std::string all(std::istreambuf_iterator<char>(maps), {});
  std::string found = "loaded:";
  for (const char* name : {"libtroupe_cuda", "libcudart", "libcublas", "libcudnn", "libcufft",
                           "libnccl", "libcuda.so"}) {
    if (all.find(name) != std::string::npos) found += fmt::format(" {}", name);
  }
  return found;
}

TEST(Loader, WorkOnTheCpuLoadsNoCudaLibrary) {
  const auto compute = [] {
    const Tensor w = randn({2, 2, 3, 3}).requires_grad_();
    sum(matmul(conv2d(ones({1, 2, 5, 5}), w), ones({3, 3}))).backward();
    return loaded_libraries();
  };
  expect_in_fresh_process({}, compute, "^loaded:$");
}

TEST(Loader, AskingForGpusLoadsThePluginBesideTheProgramAndItsRealLibraries) {
  const auto ask = [] {
    device_count(Device::Kind::cuda);
    return loaded_libraries();
  };
  expect_in_fresh_process({{"TROUPE_CUDA_PLUGIN", ""}}, ask,
                          "libtroupe_cuda libcudart libcublas libcudnn libcufft libnccl");
}

TEST(Loader, MachineWithoutADriverOrAGpuGivesOneLine) {
  expect_in_fresh_process(
      {{"TROUPE_CUDA_PLUGIN", ""}, {"CUDA_VISIBLE_DEVICES", ""}}, use_gpu,
      "^refused: cuda: (this machine has no NVIDIA driver|no GPU can be used)[^\n]*use cpu$");
}

TEST(Loader, PluginThatIsMissingOrIsNoneGivesOneLine) {
  for (const char* path : {"/nowhere/libtroupe_cuda.so", "libm.so.6"}) {
    expect_in_fresh_process({{"TROUPE_CUDA_PLUGIN", path}}, use_gpu,
                            "^refused: cuda: the plug-in did not load[^\n]*use cpu$");
  }
}

TEST(CudaLoader, GpuThatIsNotThereIsRefused) {
  REQUIRE_CUDA(1);
  expect_in_fresh_process(
      {}, [] { return to_string(ones({1}, cuda(999))); },
      "^refused: there is no cuda:999: this process sees [0-9]+ GPUs?$");
}

TEST(CudaLoader, WorkOnOneGpuMakesNoContextOnAnother) {
  REQUIRE_CUDA(2);
  const auto use_second = [] {
    const bool before = has_context(cuda(1));
    std::jthread([x = sum(matmul(ones({2, 2}, cuda(1)), ones({2, 2}, cuda(1))))]() mutable {
      current_stream(cuda(1))->record().wait();
      std::exchange(x, {}).item();
      release_cached_memory(cuda(1));
    }).join();
    return fmt::format("{} {} {}", before, has_context(cuda(1)), has_context(cuda(0)));
  };
  expect_in_fresh_process({}, use_second, "^false true false$");
}

}  // namespace
}  // namespace troupe::test
