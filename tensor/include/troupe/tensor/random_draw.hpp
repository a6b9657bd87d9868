#pragma once

// Troupe's own: not part of the compatibility promise.

#include <cstdint>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Names one endless sequence of random numbers, which kernels can produce again and again.
struct RandomDraw {
  /// Two contiguous i64: the key, and an offset that kernels add to `call`, wrapping around. They
  /// are in device memory so that a replayed graph can be given new values.
  Tensor key;
  uint64_t call = 0;
};

/// Takes the calling thread's next draw.
RandomDraw next_draw(Device device = {});

}  // namespace troupe
