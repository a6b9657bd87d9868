#include <dlfcn.h>
#include <gtest/gtest.h>

#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

class CudaCapture : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_CUDA(1); }

  static void expect_a_capture_to_work() {
    const Tensor x = zeros({4}, cuda());
    backend(cuda()).capture([&] { x.copy_(3); })->replay();
    EXPECT_EQ(sum(x).item(), 12);
  }
};

TEST_F(CudaCapture, MayFreeATensorThatAStreamUsedWhichIsGone) {
  const Tensor x = zeros({4}, cuda());
  Tensor shared = ones({1000}, cuda());
  current_stream(cuda())->synchronize();
  {
    const StreamPtr other = new_stream(cuda());
    const UseStream use(other);
    EXPECT_EQ(sum(shared).item(), 1000);
  }
  const auto recording = backend(cuda()).capture([&] {
    shared = {};
    x.copy_(3);
  });
  recording->replay();
  EXPECT_EQ(sum(x).item(), 12);
}

TEST_F(CudaCapture, ThatAnotherLibrarySpoilsIsAnErrorAndTheNextWorks) {
  const std::string runtime(is_emulated() ? environment("TROUPE_CUDA_PLUGIN")
                                          : "libtroupe_cuda.so");
  void* plugin = ::dlopen(runtime.c_str(), RTLD_NOW | RTLD_NOLOAD);
  ASSERT_NE(plugin, nullptr);
  const auto allocate = reinterpret_cast<int (*)(void**, size_t)>(::dlsym(plugin, "cudaMalloc"));
  void* data = nullptr;
  EXPECT_ERROR(backend(cuda()).capture([&] { allocate(&data, 4); }), Error, "ending a capture");
  expect_a_capture_to_work();
  const auto spoil_and_throw = [&] {
    allocate(&data, 4);
    throw Error("it has noticed");
  };
  EXPECT_ERROR(backend(cuda()).capture(spoil_and_throw), Error, "it has noticed");
  expect_a_capture_to_work();
}

}  // namespace
}  // namespace troupe::test
