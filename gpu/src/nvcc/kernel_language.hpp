#pragma once

// All that the kernels ask of their compiler beyond CUDA's keywords and `__shfl_xor_sync`. The
// tests' emulator has a header of the same name, whose versions check each access.

#include <array>
#include <cstdint>
#include <type_traits>

#include <cuda_runtime.h>

#include "work.hpp"

namespace troupe::gpu {

/// `index`, which is in [0, size).
__device__ inline int64_t within(int64_t index, int64_t /*size*/) { return index; }

/// An array that the threads of a block share. Declare it `__shared__`.
template <class T, int Size>
struct Shared {
  __device__ T load(int i) const { return items[i]; }
  __device__ void store(int i, const T& value) { items[i] = value; }

  T items[Size];
};

template <class... Parameters>
cudaError_t start_kernel(const Work& work, const char* /*name*/, void (*kernel)(Parameters...),
                         dim3 blocks, dim3 threads, std::type_identity_t<Parameters>... arguments) {
  std::array<void*, sizeof...(Parameters)> addresses{&arguments...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, addresses.data(),
                          0, work.stream());
}

}  // namespace troupe::gpu
