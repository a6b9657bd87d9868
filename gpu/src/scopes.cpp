#include "scopes.hpp"

#include "check.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::gpu {
namespace {

// The device is tracked here because `cudaGetDevice` says 0 for a thread that has chosen none.
// Restoring that would create a context on a GPU that may be another process's.
constexpr int no_device = -1;
thread_local int scoped_device = no_device;

}  // namespace

UseDevice::UseDevice(int device) : outer_(scoped_device) {
  if (device != outer_) check(cudaSetDevice(device), "choosing a GPU");
  scoped_device = device;
}

UseDevice::~UseDevice() {
  if (outer_ != no_device && outer_ != scoped_device) cudaSetDevice(outer_);
  scoped_device = outer_;
}

void release_on(int device, const std::function<void()>& release) noexcept try {
  const UseDevice use(device);
  const OutsideCapture outside;
  release();
} catch (const Error&) {
  return;
}

}  // namespace troupe::gpu
