#pragma once

// Scopes that change what CUDA keeps for the calling thread.

#include <functional>

#include <cuda_runtime_api.h>

namespace troupe::gpu {

/// Makes a device the calling thread's current one until the scope ends.
class [[nodiscard]] UseDevice {
 public:
  explicit UseDevice(int device);
  UseDevice(const UseDevice&) = delete;
  UseDevice& operator=(const UseDevice&) = delete;
  ~UseDevice();

 private:
  int outer_;
};

/// Lets a thread that is capturing make calls that have nothing to do with its graph, such as
/// allocating memory, until the scope ends.
class [[nodiscard]] OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// For destructors: calls `release` with `device` current. Errors are ignored, since a device that
/// has failed has lost all its resources.
void release_on(int device, const std::function<void()>& release) noexcept;

}  // namespace troupe::gpu
