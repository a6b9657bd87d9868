#include "troupe/tensor/dlpack.hpp"

#include <array>

#include <dlpack/dlpack.h>
#include <gmock/gmock.h>

#include "lazy_stream.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe::test {
namespace {

/// Another library's [2, 3] tensor over twelve floats, which counts calls of its deleter.
struct Foreign {
  explicit Foreign(Device device = {}) : memory(arange(12).to({DType::f32, device})) {
    current_stream(device)->synchronize();
    managed.dl_tensor = {.data = memory.raw_data(),
                         .device = {device.is_cuda() ? kDLCUDA : kDLCPU, device.index},
                         .ndim = 2,
                         .dtype = {kDLFloat, 32, 1},
                         .shape = shape.data(),
                         .strides = strides.data()};
    managed.manager_ctx = this;
    managed.deleter = [](DLManagedTensor* self) {
      ++static_cast<Foreign*>(self->manager_ctx)->deleted;
    };
  }

  Tensor memory;
  std::array<int64_t, 2> shape{2, 3};
  std::array<int64_t, 2> strides{3, 1};
  DLManagedTensor managed{};
  int deleted = 0;
};

TEST(DeviceDLPack, ExportDescribesTheViewAndKeepsItsMemory) {
  Tensor x = arange(24).to({DType::f32, test_device()}).view({4, 6}).slice(1, 1, 6, 2).transpose();
  const std::weak_ptr<Storage> memory = x.storage();
  DLManagedTensor* managed = to_dlpack(x);
  const DLTensor& seen = managed->dl_tensor;
  EXPECT_EQ(static_cast<std::byte*>(seen.data) + seen.byte_offset, x.storage()->data() + 4);
  EXPECT_EQ(seen.device.device_type, x.device().is_cuda() ? kDLCUDA : kDLCPU);
  x = {};
  EXPECT_THAT(std::vector(seen.shape, seen.shape + seen.ndim), testing::ElementsAre(3, 4));
  EXPECT_THAT(std::vector(seen.strides, seen.strides + seen.ndim), testing::ElementsAre(2, 6));
  EXPECT_FALSE(memory.expired());
  managed->deleter(managed);
  EXPECT_TRUE(memory.expired());
}

TEST(DeviceDLPack, ImportSharesMemoryUntilItsLastViewIsGone) {
  Foreign foreign(test_device());
  foreign.strides = {1, 4};
  foreign.managed.dl_tensor.byte_offset = 8;
  Tensor x = from_dlpack(&foreign.managed);
  EXPECT_EQ(x.device(), test_device());
  EXPECT_THAT(x.to_vector<float>(), testing::ElementsAre(2, 6, 10, 3, 7, 11));
  Tensor row = x[1];
  x = {};
  row *= -1;
  EXPECT_EQ(foreign.deleted, 0);
  row = {};
  EXPECT_EQ(foreign.deleted, 1);
  // On another stream, so that the emulator objects unless the write came before the deleter.
  const UseStream other(new_stream(test_device()));
  EXPECT_THAT(foreign.memory.to_vector<float>(),
              testing::ElementsAre(0, 1, 2, -3, 4, 5, 6, -7, 8, 9, 10, -11));
}

TEST(DeviceDLPack, EveryTypeHasItsCodeAndComesBack) {
  for (const auto& [dtype, code, bits] :
       std::vector<std::tuple<DType, int, int>>{{DType::boolean, 6, 8},
                                                {DType::u8, 1, 8},
                                                {DType::i32, 0, 32},
                                                {DType::i64, 0, 64},
                                                {DType::f16, 2, 16},
                                                {DType::bf16, 4, 16},
                                                {DType::f32, 2, 32},
                                                {DType::f64, 2, 64}}) {
    const Tensor all = arange(6).to({dtype, test_device()});
    for (const Tensor& x : {all, all[4], all.slice(0, 3, 3), all.slice(0, 1).expand({2, 5})}) {
      DLManagedTensor* managed = to_dlpack(x);
      EXPECT_EQ(managed->dl_tensor.dtype.code, code) << to_string(dtype);
      EXPECT_EQ(managed->dl_tensor.dtype.bits, bits) << to_string(dtype);
      const Tensor back = from_dlpack(managed);
      EXPECT_TRUE(same_bits(back, x));
      EXPECT_TRUE(x.numel() == 0 || back.storage() == x.storage());
    }
  }
}

TEST(DLPack, QueuedWorkEndsBeforeAnExportAndBeforeTheDeleter) {
  Foreign foreign;
  const UseStream lazy(std::make_shared<LazyStream>());
  const Tensor twice = from_dlpack(&foreign.managed) * 2;
  EXPECT_EQ(foreign.deleted, 0);
  DLManagedTensor* managed = to_dlpack(twice);
  EXPECT_EQ(static_cast<const float*>(managed->dl_tensor.data)[5], 10);
  EXPECT_EQ(foreign.deleted, 1);
  managed->deleter(managed);
}

TEST(DLPack, WhatTheFormatLeavesOpenIsTaken) {
  Foreign foreign;
  DLTensor& source = foreign.managed.dl_tensor;
  foreign.managed.deleter = nullptr;
  source.device.device_type = kDLCUDAHost;
  foreign.shape = {1, 3};
  foreign.strides = {-7, 2};
  EXPECT_THAT(from_dlpack(&foreign.managed).to_vector<float>(), testing::ElementsAre(0, 2, 4));
  foreign.shape = {3, 2};
  source.strides = nullptr;
  EXPECT_EQ(from_dlpack(&foreign.managed).strides(), Strides({2, 1}));
  source.ndim = 0;
  source.shape = nullptr;
  source.byte_offset = 20;
  EXPECT_EQ(from_dlpack(&foreign.managed).item(), 5);

  Foreign nothing;
  nothing.shape = {0, 3};
  nothing.managed.dl_tensor.data = nullptr;
  EXPECT_EQ(from_dlpack(&nothing.managed).shape(), Shape({0, 3}));
  EXPECT_EQ(nothing.deleted, 1);
}

TEST(DLPack, TwoImportsOfOneMemoryMayOverlapInPlace) {
  Foreign first;
  Foreign second;
  first.shape = second.shape = {5, 2};
  first.strides = second.strides = {1, 5};
  second.managed.dl_tensor.data = first.memory.raw_data() + 4;
  from_dlpack(&second.managed) += from_dlpack(&first.managed);
  EXPECT_THAT(first.memory.to_vector<float>(),
              testing::ElementsAre(0, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 11));
}

TEST(DLPack, RefusedTensorStaysWithItsOwner) {
  const auto refused = [](const std::function<void(DLTensor&)>& spoil, std::string_view cause) {
    Foreign foreign;
    spoil(foreign.managed.dl_tensor);
    EXPECT_ERROR(from_dlpack(&foreign.managed), Error, cause);
    EXPECT_EQ(foreign.deleted, 0) << cause;
  };
  refused([](DLTensor& x) { x.dtype = {kDLInt, 16, 1}; }, "code 0, 16 bits");
  refused([](DLTensor& x) { x.dtype = {kDLComplex, 64, 1}; }, "code 5");
  refused([](DLTensor& x) { x.dtype.lanes = 4; }, "4 lanes");
  refused([](DLTensor& x) { x.device.device_type = kDLMetal; }, "device type 8");
  refused([](DLTensor& x) { x.device = {kDLCUDA, 999}; }, "cuda");
  refused([](DLTensor& x) { x.device = {kDLCUDA, -1}; }, "cuda");
  refused([](DLTensor& x) { x.ndim = -1; }, "-1 dimensions");
  refused([](DLTensor& x) { x.ndim = 9; }, "9 dimensions");
  refused([](DLTensor& x) { x.shape = nullptr; }, "the shape is null");
  refused([](DLTensor& x) { x.shape[0] = -2; }, "(-2, 3)");
  refused([](DLTensor& x) { x.strides[1] = -1; }, "dimension 1 has the stride -1");
  refused([](DLTensor& x) { x.strides[1] = INT64_MAX; }, "fits no memory");
  refused([](DLTensor& x) { x.strides[0] = INT64_MAX / 3; }, "fits no memory");
  refused([](DLTensor& x) { x.byte_offset = UINT64_MAX - 3; }, "fits no memory");
  refused([](DLTensor& x) { x.byte_offset = 2; }, "not aligned for f32");
  refused([](DLTensor& x) { x.data = nullptr; }, "the data is null");
  EXPECT_ERROR(from_dlpack(nullptr), Error, "null");
}

TEST(DLPack, ExportRefusesWhatTheReceiverCouldNotFollow) {
  EXPECT_ERROR(static_cast<void>(to_dlpack({})), Error, "undefined");
  EXPECT_ERROR(static_cast<void>(to_dlpack(ones({2}).requires_grad_())), Error, "detach()");
  const TensorFunction captured =
      compile([](const Tensors& in) { return Tensors{from_dlpack(to_dlpack(in[0] + 1))}; });
  EXPECT_ERROR(captured({ones({2})}), Error, "export a tensor");
}

}  // namespace
}  // namespace troupe::test
