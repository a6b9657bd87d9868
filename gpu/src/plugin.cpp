#include "troupe/tensor/plugin.hpp"

#include <atomic>
#include <deque>
#include <mutex>

#include <cuda.h>

#include "allocator.hpp"
#include "backend.hpp"
#include "check.hpp"

namespace troupe::gpu {
namespace {

int count_devices() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    throw InputError("cuda: this machine has no NVIDIA driver; install one, or use cpu");
  }
  if (driver / 1000 < CUDART_VERSION / 1000) {
    throw InputError(
        "cuda: the NVIDIA driver is for CUDA {}, and Troupe needs {}; update it, or use cpu",
        driver / 1000, CUDART_VERSION / 1000);
  }
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    throw InputError("cuda: no GPU can be used ({}); use cpu", cudaGetErrorString(status));
  }
  return count;
}

/// Looks up a function in the driver. The driver is not linked, since the plug-in must load on
/// machines that have none.
template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, CUDART_VERSION / 1000 * 1000,
                                         cudaEnableDefault, nullptr),
        name);
  if (address == nullptr) throw Error("the NVIDIA driver has no {}", name);
  return reinterpret_cast<Function*>(address);
}

void await_users(const Block& block) noexcept try {
  for (const Lane* user : block.users()) user->mark()->synchronize();
} catch (const Error&) {
  return;  // The device has failed, which the next call on it reports.
}

class CudaPlugin final : public Plugin {
 public:
  int device_count() const override { return static_cast<int>(devices_.size()); }

  Backend& backend(int index) override {
    Slot& slot = devices_[index];
    if (!slot.ready) {
      const std::scoped_lock lock(slot.mutex);
      if (!slot.backend) slot.backend = new_backend(index);
      slot.ready = true;
    }
    return *slot.backend;
  }

  bool has_context(int index) const override {
    CUdevice device = 0;
    unsigned flags = 0;
    int active = 0;
    return driver_function<decltype(cuDeviceGet)>("cuDeviceGet")(&device, index) == CUDA_SUCCESS &&
           driver_function<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState")(
               device, &flags, &active) == CUDA_SUCCESS &&
           active != 0;
  }

  std::shared_ptr<Storage> borrow(int index, std::byte* data, int64_t bytes,
                                  std::shared_ptr<void> owner) override {
    const BlockPtr block(new Block(data, bytes, nullptr),
                         [owner = std::move(owner)](const Block* freed) mutable {
                           await_users(*freed);
                           delete freed;
                           owner.reset();
                         });
    return std::make_shared<BlockStorage>(Device{Device::Kind::cuda, index}, block, bytes);
  }

 private:
  struct Slot {
    std::atomic<bool> ready = false;
    std::mutex mutex;
    std::unique_ptr<Backend> backend;
  };

  std::deque<Slot> devices_{static_cast<size_t>(count_devices())};
};

}  // namespace
}  // namespace troupe::gpu

troupe::Plugin* troupe_new_plugin() { return new troupe::gpu::CudaPlugin; }
