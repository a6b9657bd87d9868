#pragma once

#include "kernels/elements.cuh"
#include "troupe/tensor/philox.hpp"
#include "troupe/tensor/random_draw.hpp"

namespace troupe::gpu {

/// A `RandomDraw` as a kernel's argument.
struct Draw {
  Span<const uint64_t> key;
  uint64_t call;

  /// Uniform numbers [first, first + 4).
  __device__ Pack<float> uniform(int64_t first) const {
    const auto block = static_cast<uint64_t>(first / 4);
    auto words = philox(at(key, 0), at(key, 1) + call, block);
    if (const int64_t skipped = first % 4; skipped > 0) {
      // Shifted one word at a time, since an array with a computed index cannot stay in registers.
      auto next = philox(at(key, 0), at(key, 1) + call, block + 1);
      for (int64_t i = 0; i < skipped; ++i) {
        words = {words[1], words[2], words[3], next[0]};
        next = {next[1], next[2], next[3], 0};
      }
    }
    return {to_uniform(words[0]), to_uniform(words[1]), to_uniform(words[2]), to_uniform(words[3])};
  }
};

}  // namespace troupe::gpu
