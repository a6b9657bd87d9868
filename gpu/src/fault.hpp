#pragma once

#include <cstdint>

namespace troupe::gpu {

/// Where kernels report an index that is out of range, or another bad value, in pinned memory. An
/// assertion would ruin the device's context, and with it every other stream.
struct Fault {
  enum class Kind : uint8_t { none, index, target, refusal };

  int64_t index = 0;
  int64_t bound = 0;
  const char* message =
      nullptr;  ///< For a refusal. It is in host memory; see `Backend::refuse_any`.
  Kind kind = Kind::none;
};

}  // namespace troupe::gpu
