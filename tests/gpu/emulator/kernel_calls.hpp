#pragma once

// What a kernel's threads see and may call, under CUDA's names, and how a grid is launched. One
// host thread runs them all, a block at a time. A thread keeps running until it ends or meets a
// barrier.

#include <cstdint>
#include <functional>

#include "machine.hpp"

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
unsigned __shfl_xor_sync(unsigned lanes, unsigned value, int mask);
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void cudaGraphSetConditional(cudaGraphConditionalHandle handle, unsigned value);

namespace troupe::emulator {

cudaError_t launch_kernel(const std::string& name, cudaStream_t stream, dim3 blocks, dim3 threads,
                          std::vector<Access> accesses, std::function<void()> thread);

/// Fails the running kernel, and stops the calling thread for good.
[[noreturn]] void overrun(int64_t index, int64_t size);

/// Who has touched one element of shared memory since the block's last barrier.
class SharedHistory {
 public:
  void note(bool writes);

 private:
  struct Touch {
    uint64_t phase = 0;
    int thread = 0;
  };

  Touch write_, read_;
};

}  // namespace troupe::emulator
