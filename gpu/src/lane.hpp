#pragma once

#include <memory>

#include <cuda_runtime_api.h>

#include "troupe/tensor/device_queue.hpp"

namespace troupe::gpu {

/// A CUDA stream that does not synchronize with the legacy one. Memory remembers the lanes that
/// used it, so they are handed on and never destroyed.
class Lane {
 public:
  /// One that has no work and no other holder. It goes back when the last copy is gone.
  static std::shared_ptr<const Lane> take(int device);

  int device() const { return device_; }
  cudaStream_t stream() const { return stream_; }

  std::shared_ptr<const Marker> mark() const;
  void wait(const Marker& marker) const;

 private:
  explicit Lane(int device);

  int device_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace troupe::gpu
