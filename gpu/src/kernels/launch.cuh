#pragma once

// How kernels are launched, and how their threads share out the work. A grid's size depends on the
// device, so every kernel loops over its items, and none lets a result depend on the grid.

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "check.hpp"
#include "kernel_language.hpp"
#include "work.hpp"

namespace troupe::gpu {

inline constexpr int warp_size = 32;
inline constexpr int block_size = 256;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Grid {
  int64_t blocks;  ///< As many as could be kept busy.
  dim3 threads;
};

/// The only way to launch a kernel. The kernel's spans come from `work`, which therefore knows all
/// the memory that the kernel touches.
template <class Kernel, class... Arguments>
void start(const Work& work, const char* name, Kernel kernel, Grid grid, Arguments... arguments) {
  constexpr int64_t blocks_per_processor = 64;  // Enough waves to hide that the last is not full.
  const int64_t blocks = std::min(grid.blocks, blocks_per_processor * work.processors());
  if (blocks == 0 || work.is_rehearsal()) return;
  check(start_kernel(work, name, kernel, static_cast<unsigned>(blocks), grid.threads, arguments...),
        name);
}

// -- A thread per item ---------------------------------------------------------------------------

inline Grid threads_for(int64_t items) { return {ceil_div(items, block_size), block_size}; }

template <class Visit>
__device__ void each_item(int64_t items, Visit visit) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < items; i += step) visit(i);
}

// -- A team per row: a warp for a short row, and a block for a long one --------------------------

inline Grid teams_for(int64_t rows, int64_t width) {
  constexpr int warps = 4;
  if (width > 2048) return {rows, block_size};
  return {ceil_div(rows, warps), {warp_size, warps}};
}

template <class Visit>
__device__ void each_row(int64_t rows, Visit visit) {
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; i < rows; i += step) visit(i);
}

/// Elements that a thread takes at once, which is one 16-byte load in f32.
inline constexpr int pack_size = 4;

/// Calls `visit(column, columns left)` for this thread's packs of a row.
template <class Visit>
__device__ void each_pack(int64_t width, Visit visit) {
  for (int64_t i = threadIdx.x * pack_size; i < width; i += blockDim.x * pack_size) {
    visit(i, width - i);
  }
}

__device__ inline bool leads_team() { return threadIdx.x == 0; }

/// The `value` of the warp lane whose number differs from this thread's in the bits of `mask`.
template <class T>
__device__ T exchange(T value, int mask) {
  std::array<unsigned, sizeof(T) / sizeof(unsigned)> words;
  memcpy(words.data(), &value, sizeof value);
  for (unsigned& word : words) word = __shfl_xor_sync(~0U, word, mask);
  memcpy(&value, words.data(), sizeof value);
  return value;
}

/// Combines the values of a whole team in a fixed order, and gives each member the result.
template <class T, class Combine>
__device__ T team_reduce(T value, Combine combine) {
  for (int mask = warp_size / 2; mask > 0; mask /= 2) value = combine(value, exchange(value, mask));
  if (blockDim.x == warp_size) return value;

  constexpr int warps = block_size / warp_size;
  __shared__ Shared<T, warps> of_warp;
  if (threadIdx.x % warp_size == 0) of_warp.store(static_cast<int>(threadIdx.x / warp_size), value);
  __syncthreads();
  value = of_warp.load(0);
  for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warp.load(warp));
  __syncthreads();  // The next reduction stores to the same places.
  return value;
}

template <class T>
__device__ T team_sum(T value) {
  return team_reduce(value, [](T a, T b) { return a + b; });
}

}  // namespace troupe::gpu
