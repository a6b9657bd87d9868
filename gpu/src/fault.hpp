#pragma once

#include <cstdint>

namespace troupe::gpu {

/// Where kernels report an index that is out of range, in pinned memory. An assertion would ruin
/// the device's context, and with it every other stream.
struct Fault {
  enum class Kind : uint8_t { none, index, target };

  int64_t index = 0;
  int64_t bound = 0;
  Kind kind = Kind::none;
};

}  // namespace troupe::gpu
