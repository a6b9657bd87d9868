#include "gpu/emulator/counts.hpp"
#include "support/devices.hpp"
#include "workers.hpp"

namespace troupe::test {
namespace {

/// To worker 1, GPUs 0 and 1 change places.
struct CudaRpc : Workers {
  CudaRpc() : Workers("plain", {.device_maps = {{"worker1", {{0, 1}, {1, 0}}}}}) {}
  void SetUp() override { REQUIRE_CUDA(2); }
};

TEST_F(CudaRpc, TensorsArriveOnTheMappedDeviceAndResultsComeBack) {
  const Tensor host = randn({3, 5});
  const Tensor x = host.to(cuda(0)).transpose();
  EXPECT_EQ(rpc::call(1, "device", {x}).as<Device>(), cuda(1));
  EXPECT_EQ(rpc::call(2, "device", {x}).as<Device>(), cuda(0));
  EXPECT_EQ(rpc::call(0, "device", {x}).as<Device>(), cuda(0));

  const auto back = rpc::call(1, "echo_value", {Tensors{x, host, x.to(cuda(1))}}).as<Tensors>();
  EXPECT_EQ(back[0].device(), cuda(0));
  EXPECT_EQ(back[1].device(), Device());
  EXPECT_EQ(back[2].device(), cuda(1));
  EXPECT_TRUE(same_bits(back[0].to(Device()), host.transpose()));
  EXPECT_TRUE(same_bits(back[2].to(Device()), host.transpose()));
}

/// Echoes a large tensor, and gives the bytes that crossed this process's bus in the last round.
int64_t echo_large_tensors() {
  int64_t bytes = 0;
  for (int round = 0; round < 3; ++round) {
    const Tensor host = randn({600, 500});
    const Tensor x = host.to(cuda(0)).requires_grad_();
    if (is_emulated()) emulator::take_counts();
    const auto back =
        rpc::call(1, "echo_value", {Tensors{x, ones({2}, cuda(1)), x.detach().transpose()}})
            .as<Tensors>();
    if (is_emulated()) bytes = emulator::take_counts()["a copy across the bus"].bytes;
    EXPECT_EQ(back[0].device(), cuda(0));
    EXPECT_TRUE(back[0].requires_grad());
    EXPECT_TRUE(same_bits(back[0], host));
    EXPECT_TRUE(same_bits(back[1], ones({2})));
    EXPECT_TRUE(same_bits(back[2], host.transpose()));
  }
  return bytes;
}

TEST_F(CudaRpc, LargeTensorsSkipTheHostAndTheirCopiesAreFreed) {
  EXPECT_LT(echo_large_tensors(), 1000);
  EXPECT_TRUE(eventually([] { return memory_stats(cuda(0)).in_use == 0; }));
}

TEST_F(CudaRpc, LargeTensorsGoThroughTheHostBetweenGpusThatCannotReachEachOther) {
  if (!is_emulated()) GTEST_SKIP() << "it needs the emulator's separate GPUs";
  rpc::join();
  ::setenv("TROUPE_EMULATED_IPC", "0", 1);
  rpc::init({.arguments = {{"worker", "plain"}}});
  EXPECT_GT(echo_large_tensors(), 4 * 600 * 500 * 4);
}

TEST_F(CudaRpc, LargeTensorGoesThroughTheHostIfItsGpuHasNoRoomForACopy) {
  if (!is_emulated()) GTEST_SKIP() << "it needs the emulator's small GPU";
  echo_large_tensors();
  const Tensor x = ones({4 << 20}, cuda(0));
  ::setenv("TROUPE_EMULATED_MEMORY", "25165824", 1);
  EXPECT_EQ(rpc::call(1, "device", {x}).as<Device>(), cuda(1));
}

TEST_F(CudaRpc, CallsFollowTheCallersStream) {
  const Tensor host = randn({64});
  const UseStream side(new_stream(cuda(0)));
  std::vector<rpc::Future<Tensor>> results;
  results.reserve(8);
  for (int i = 0; i < 8; ++i) results.push_back(rpc::call_async<neg>(i % 4, host.to(cuda(0)) + i));
  for (int i = 0; const Tensor& result : rpc::wait_all(results)) {
    EXPECT_TRUE(same_bits((result * 2).to(Device()), -(host + i++) * 2));
  }
}

TEST_F(CudaRpc, ReferencesAutogradAndTheOptimizerWorkOnGpus) {
  const Tensor weight = randn({3, 3}).requires_grad_();
  const Tensor input = randn({3, 3}).requires_grad_();
  const Tensor x = input.detach().to(cuda(0)).requires_grad_();
  const rpc::Ref<Tensor> remote(rpc::remote(1, "as_parameter", {weight.detach().to(cuda(0))}));
  EXPECT_EQ(remote.call<&Tensor::device>(), cuda(1));
  const rpc::Optimizer optimizer({remote}, optim::SGD{.lr = 0.5});

  const rpc::ContextScope context;
  context.backward({sum(rpc::call<sin>(2, remote.call<matmul>(x)))});
  optimizer.step(context);

  sum(sin(matmul(weight, input))).backward();
  EXPECT_EQ(context.gradient(x).device(), cuda(0));
  EXPECT_TRUE(close(context.gradient(x).to(Device()), input.grad(), 1e-4, 1e-5));
  EXPECT_TRUE(close(remote.fetch().to(Device()), weight - 0.5 * weight.grad(), 1e-4, 1e-5));
}

TEST_F(CudaRpc, AMissingDeviceIsNamedAndTheCalleeGoesOn) {
  rpc::join();
  rpc::init({.arguments = {{"worker", "plain"}}, .device_maps = {{"worker1", {{0, 99}}}}});
  EXPECT_ERROR(rpc::call<neg>(1, ones({2}, cuda(0))), InputError, "cuda:99");
  EXPECT_EQ(rpc::call<neg>(1, ones({}, cuda(1))).item(), -1);
}

}  // namespace
}  // namespace troupe::test
