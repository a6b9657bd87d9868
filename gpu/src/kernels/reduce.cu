// Reductions of [outer, n, inner]. A long `n` is cut into parts whose results are reduced in turn.
// The cuts depend only on the shape, and nothing is atomic, so the bits are the same in every run.

#include "kernels/elements.cuh"
#include "kernels/kernels.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::gpu {
namespace {

template <class T>
struct Total {
  using Value = T;
  T value;

  __device__ static Total none() { return {0}; }
  __device__ static Total of(T value, Span<const int64_t>, int64_t, int64_t) { return {value}; }
  __device__ static Total combine(Total a, Total b) { return {a.value + b.value}; }
  __device__ void save_position(Span<int64_t>, int64_t) const {}
};

template <class T, bool Largest>
struct Extreme {
  using Value = T;
  static constexpr int64_t nowhere = INT64_MAX;
  T value;
  int64_t position;

  __device__ static Extreme none() { return {0, nowhere}; }

  /// Element `i`, which lies at `position` along `n`. If it is the result of an earlier pass, its
  /// position comes from `positions` instead.
  __device__ static Extreme of(T value, Span<const int64_t> positions, int64_t i,
                               int64_t position) {
    return {value, positions.data != nullptr ? at(positions, i) : position};
  }

  __device__ static bool beats(T a, T b) {
    return (Largest ? a > b : a < b) || (a != a && b == b);  // NOLINT(misc-redundant-expression)
  }

  __device__ static Extreme combine(Extreme a, Extreme b) {
    if (a.position > b.position) return choose(b, a);
    return choose(a, b);
  }

  __device__ static Extreme choose(Extreme first, Extreme second) {
    return second.position != nowhere && beats(second.value, first.value) ? second : first;
  }

  __device__ void save_position(Span<int64_t> positions, int64_t i) const {
    if (positions.data != nullptr) at(positions, i) = position;
  }
};

/// From [outer, n, inner] to [outer, parts, inner]. Any of the spans but `in` may be null.
template <class R>
struct ReducePass {
  Span<const typename R::Value> in;
  Span<const int64_t> in_positions;
  Span<typename R::Value> out;
  Span<int64_t> out_positions;
  int64_t outer, n, inner, parts, part_size;

  __device__ int64_t end_of(int64_t part) const { return std::min(n, (part + 1) * part_size); }

  __device__ void save(int64_t i, R result) const {
    if (out.data != nullptr) at(out, i) = result.value;
    result.save_position(out_positions, i);
  }
};

/// For contiguous `n`: a team reads along each part.
template <class R>
__global__ void reduce_rows_kernel(ReducePass<R> pass) {
  each_row(pass.outer * pass.parts, [&](int64_t row) {
    const int64_t start = row % pass.parts * pass.part_size;
    const int64_t first = row / pass.parts * pass.n + start;
    R result = R::none();
    each_pack(pass.end_of(row % pass.parts) - start, [&](int64_t j, int64_t left) {
      const auto x = load<typename R::Value>(pass.in, {first + j, left});
      for (int k = 0; k < pack_size; ++k) {
        if (k >= left) break;
        result = R::combine(result, R::of(x[k], pass.in_positions, first + j + k, start + j + k));
      }
    });
    result = team_reduce(result, [](R a, R b) { return R::combine(a, b); });
    if (leads_team()) pass.save(row, result);
  });
}

/// Threads along x take adjacent results, and those along y share one.
template <class R>
__global__ void reduce_columns_kernel(ReducePass<R> pass) {
  __shared__ Shared<R, block_size> partial;
  const auto slot = [](unsigned y) { return static_cast<int>(y * blockDim.x + threadIdx.x); };
  const int64_t results = pass.outer * pass.parts * pass.inner;
  for (int64_t block = blockIdx.x; block * blockDim.x < results; block += gridDim.x) {
    const int64_t i = block * blockDim.x + threadIdx.x;
    const int64_t part = i / pass.inner % pass.parts;
    const int64_t first = i / pass.inner / pass.parts * pass.n * pass.inner + i % pass.inner;
    const int64_t end = i < results ? pass.end_of(part) : 0;
    R result = R::none();
    for (int64_t row = part * pass.part_size + threadIdx.y; row < end; row += blockDim.y) {
      const int64_t element = first + row * pass.inner;
      result = R::combine(result, R::of(at(pass.in, element), pass.in_positions, element, row));
    }
    if (blockDim.y > 1) {
      partial.store(slot(threadIdx.y), result);
      __syncthreads();
      for (unsigned y = 1; threadIdx.y == 0 && y < blockDim.y; ++y) {
        result = R::combine(result, partial.load(slot(y)));
      }
      __syncthreads();
    }
    if (threadIdx.y == 0 && i < results) pass.save(i, result);
  }
}

/// Values, and where they were found. Either may be undefined.
struct Found {
  Tensor values, positions;
};

template <class R>
void reduce_as(const Found& out, const Found& in) {
  using T = typename R::Value;
  constexpr int64_t per_thread = 32;  // Terms that add one after another.
  const int64_t outer = in.values.size(0);
  const int64_t n = in.values.size(1);
  const int64_t inner = in.values.size(2);
  const bool by_rows = inner == 1 && n > per_thread;
  const unsigned sharers = n > per_thread ? block_size / warp_size : 1;
  const int64_t part_size = per_thread * (by_rows ? block_size : sharers);
  const int64_t parts = std::max<int64_t>(1, ceil_div(n, part_size));

  Found next = out;
  if (parts > 1) {
    next.values = empty({outer, parts, inner}, in.values.options());
    if (out.positions.defined())
      next.positions = empty(next.values.shape(), out.positions.options());
  }
  Work work(in.values.device());
  const ReducePass<R> pass{work.reads<T>(in.values),
                           work.reads<int64_t>(in.positions),
                           work.writes<T>(next.values),
                           work.writes<int64_t>(next.positions),
                           outer,
                           n,
                           inner,
                           parts,
                           part_size};
  if (by_rows) {
    start(work, "reduce", reduce_rows_kernel<R>, teams_for(outer * parts, n), pass);
  } else {
    const dim3 threads{block_size / sharers, sharers};
    start(work, "reduce", reduce_columns_kernel<R>,
          {ceil_div(outer * parts * inner, threads.x), threads}, pass);
  }
  if (parts > 1) reduce_as<R>(out, next);
}

}  // namespace

void reduce(Reduction reduction, const Tensor& out, const Tensor& in) {
  const bool locates = reduction == Reduction::argmax || reduction == Reduction::argmin;
  const Found wanted = locates ? Found{{}, out} : Found{out, {}};
  with_compute_type(in.dtype(), [&]<class T>(T) {
    if (reduction == Reduction::sum) {
      reduce_as<Total<T>>(wanted, {in, {}});
    } else if (reduction == Reduction::max || reduction == Reduction::argmax) {
      reduce_as<Extreme<T, true>>(wanted, {in, {}});
    } else {
      reduce_as<Extreme<T, false>>(wanted, {in, {}});
    }
  });
}

}  // namespace troupe::gpu
