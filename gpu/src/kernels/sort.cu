// A merge sort in which each element finds its own place, by counting the elements that precede it.
// No two threads write to one place and none waits for another. When only the first k of a row are
// wanted, each sorted run keeps only its first k.

#include <utility>

#include "kernels/elements.cuh"
#include "kernels/kernels.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/sort_key.hpp"

namespace troupe::gpu {
namespace {

constexpr int64_t first_run_size = 32;

/// Where a pass leaves its sorted runs. The last pass writes only positions.
struct SortedRuns {
  Span<uint64_t> keys;
  Span<int64_t> positions;
  int64_t row_stride;
  int64_t wanted;

  __device__ void put(int64_t row, int64_t run_start, int64_t rank, uint64_t key,
                      int64_t position) const {
    if (rank >= wanted) return;
    const int64_t place = row * row_stride + run_start + rank;
    if (keys.data != nullptr) at(keys, place) = key;
    at(positions, place) = position;
  }
};

template <class T>
__global__ void first_runs_kernel(Span<const T> values, int64_t n, bool descending,
                                  SortedRuns out) {
  each_item(values.size, [&](int64_t item) {
    const int64_t row = item / n;
    const int64_t own = item - row * n;
    const int64_t first = own - own % first_run_size;
    const uint64_t key = sort_key(at(values, item), descending);
    int64_t rank = 0;
    for (int64_t i = first; i < std::min(first + first_run_size, n); ++i) {
      const uint64_t other = sort_key(at(values, row * n + i), descending);
      rank += other < key || (other == key && i < own) ? 1 : 0;
    }
    out.put(row, first, rank, key, own);
  });
}

/// Merges each pair of runs of `size`. Of equal keys, those of the left run come first.
__global__ void merge_runs_kernel(Span<const uint64_t> keys, Span<const int64_t> positions,
                                  int64_t n, int64_t size, SortedRuns out) {
  const int64_t kept = std::min(size, out.wanted);
  const int64_t runs = ceil_div(n, size);
  each_item(keys.size / n * runs * kept, [&](int64_t item) {
    const int64_t rank = item % kept;
    const int64_t run = item / kept % runs;
    const int64_t row = item / kept / runs;
    if (run * size + rank >= n) return;
    const int64_t own = row * n + run * size + rank;
    const uint64_t key = at(keys, own);

    const bool is_right = run % 2 == 1;
    const int64_t other_start = (run ^ 1) * size;
    int64_t low = 0;
    int64_t high = std::min(kept, n - other_start);  // Not positive for a last run without a pair.
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      const uint64_t other = at(keys, row * n + other_start + middle);
      if (other < key || (other == key && is_right)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    out.put(row, (run - run % 2) * size, rank + low, key, at(positions, own));
  });
}

}  // namespace

void argsort(const Tensor& order, const Tensor& values, bool descending) {
  const int64_t n = values.size(1);
  const int64_t wanted = order.size(1);
  Tensor keys;
  Tensor positions;
  const auto next_runs = [&](Work& work, int64_t size) {
    const bool is_last = size >= n;
    keys = is_last ? Tensor() : empty(values.shape(), order.options());
    positions = is_last ? order : empty(values.shape(), order.options());
    return SortedRuns{work.writes<uint64_t>(keys), work.writes<int64_t>(positions),
                      positions.size(1), wanted};
  };

  with_compute_type(values.dtype(), [&]<class T>(T) {
    Work work(order.device());
    start(work, "sort", first_runs_kernel<T>, threads_for(values.numel()), work.reads<T>(values), n,
          descending, next_runs(work, first_run_size));
  });
  for (int64_t size = first_run_size; size < n; size *= 2) {
    const Tensor run_keys = std::exchange(keys, {});
    const Tensor run_positions = std::exchange(positions, {});
    Work work(order.device());
    start(work, "merge", merge_runs_kernel,
          threads_for(values.size(0) * ceil_div(n, size) * std::min(size, wanted)),
          work.reads<uint64_t>(run_keys), work.reads<int64_t>(run_positions), n, size,
          next_runs(work, 2 * size));
  }
}

}  // namespace troupe::gpu
