#pragma once

#include <memory>

#include <cuda_runtime_api.h>

#include "troupe/tensor/device_queue.hpp"

namespace troupe::gpu {

/// A non-blocking CUDA stream, which does not synchronize with the legacy default stream. Blocks of
/// memory remember the lanes that used them, so lanes are pooled and never destroyed.
class Lane {
 public:
  /// A freed block records events on the lanes that it remembers, which a lane in capture mode does
  /// not allow. So captures have lanes of their own, which no block ever remembers.
  enum class Use : uint8_t { work, capture };

  /// A lane that has no work and no other holder. It returns to the pool when the last copy of the
  /// pointer is gone.
  static std::shared_ptr<const Lane> take(int device, Use use = Use::work);

  int device() const { return device_; }
  cudaStream_t stream() const { return stream_; }

  std::shared_ptr<const Marker> mark() const;
  std::shared_ptr<const Timestamp> timestamp() const;
  void wait(const Marker& marker) const;

 private:
  Lane(int device, Use use);

  int device_;
  Use use_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace troupe::gpu
