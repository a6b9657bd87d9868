#pragma once

// The emulated libraries compute in f64, on plain copies of their operands.

#include <algorithm>
#include <cstdint>
#include <vector>

#include <cuda_bf16.h>
#include <library_types.h>

namespace troupe::emulator {

inline int64_t bytes_of(cudaDataType type) {
  if (type == CUDA_R_16BF) return 2;
  return type == CUDA_R_64F ? 8 : 4;
}

inline double read_number(const void* data, cudaDataType type, int64_t i) {
  if (type == CUDA_R_16BF) return static_cast<float>(static_cast<const __nv_bfloat16*>(data)[i]);
  if (type == CUDA_R_32I) return static_cast<const int32_t*>(data)[i];
  return type == CUDA_R_32F ? static_cast<const float*>(data)[i]
                            : static_cast<const double*>(data)[i];
}

inline void write_number(void* data, cudaDataType type, int64_t i, double value) {
  if (type == CUDA_R_16BF) {
    static_cast<__nv_bfloat16*>(data)[i] = __nv_bfloat16(static_cast<float>(value));
  } else if (type == CUDA_R_32F) {
    static_cast<float*>(data)[i] = static_cast<float>(value);
  } else {
    static_cast<double*>(data)[i] = value;
  }
}

inline bool is_aligned(const void* data, int64_t alignment) {
  return reinterpret_cast<uintptr_t>(data) % alignment == 0;
}

/// What each emulated library says that it needs, and overwrites.
inline constexpr int64_t workspace_bytes = 1024;

}  // namespace troupe::emulator
