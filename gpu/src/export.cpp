#include "export.hpp"

#include <fstream>

#include "check.hpp"
#include "queue.hpp"
#include "troupe/tensor/creation.hpp"
#include "work.hpp"

namespace troupe::gpu {
namespace {

/// Starts every handle, since CUDA's own means nothing on another machine.
const std::string& boot_id() {
  static const std::string id = [] {
    std::string text;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> text;
    return text;
  }();
  return id;
}

}  // namespace

ExportedTensor export_tensor(const Tensor& x) {
  // The driver packs smaller allocations together, and a handle would show the neighbours too.
  constexpr int64_t page = 2 << 20;
  const Tensor memory = empty({(x.bytes() + page - 1) / page * page}, {DType::u8, x.device()});
  Tensor(memory.storage(), x.dtype(), x.shape(), contiguous_strides(x.shape())).copy_(x.detach());
  current_stream(x.device())->synchronize();

  const UseDevice use(x.device().index);
  cudaIpcMemHandle_t handle;
  if (cudaIpcGetMemHandle(&handle, memory.raw_data()) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  return {memory, boot_id() + std::string(handle.reserved, sizeof handle.reserved)};
}

bool import_tensor(const Tensor& out, const std::string& handle) {
  cudaIpcMemHandle_t decoded;
  if (handle.size() != boot_id().size() + sizeof decoded.reserved ||
      !handle.starts_with(boot_id())) {
    return false;
  }
  handle.copy(decoded.reserved, sizeof decoded.reserved, boot_id().size());
  const UseDevice use(out.device().index);
  void* source = nullptr;
  if (cudaIpcOpenMemHandle(&source, decoded, cudaIpcMemLazyEnablePeerAccess) != cudaSuccess) {
    cudaGetLastError();
    return false;
  }
  const std::unique_ptr<void, decltype(&cudaIpcCloseMemHandle)> opened(source,
                                                                       cudaIpcCloseMemHandle);
  launch(out.device(), [=] {
    Work work(out.device());
    check(cudaMemcpyAsync(work.writes<std::byte>(out).data, source, out.bytes(),
                          cudaMemcpyDeviceToDevice, work.stream()),
          "copying from another process");
  });
  current_stream(out.device())->synchronize();
  return true;
}

}  // namespace troupe::gpu
