// Running sums of [outer, n, inner]. A thread takes a part of a line. The parts' totals get their
// own running sums, from which each part then starts. The parts depend only on `n`, and nothing is
// atomic, so the bits are the same in every run.

#include "kernels/elements.cuh"
#include "kernels/kernels.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::gpu {
namespace {

constexpr int64_t scan_part_size = 64;

template <class T>
using ScanSum = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

/// Each of the spans but `in` may be null. `starts` and `totals` are [outer, parts, inner].
template <class T>
struct ScanPass {
  Span<const T> in;
  Span<const ScanSum<T>> starts;  ///< The running sums of `totals`.
  Span<T> out;
  Span<ScanSum<T>> totals;
  int64_t n, inner, parts, items;
  bool reverse;
};

template <class T>
__global__ void cumsum_kernel(const __grid_constant__ ScanPass<T> p) {
  each_item(p.items, [&](int64_t item) {
    const int64_t part = item / p.inner % p.parts;
    const int64_t line = item / p.inner / p.parts * p.n * p.inner + item % p.inner;
    ScanSum<T> sum = part > 0 && p.starts.data != nullptr ? at(p.starts, item - p.inner) : 0;
    for (int64_t i = part * scan_part_size; i < std::min((part + 1) * scan_part_size, p.n); ++i) {
      const int64_t place = line + (p.reverse ? p.n - 1 - i : i) * p.inner;
      sum += at(p.in, place);
      if (p.out.data != nullptr) at(p.out, place) = static_cast<T>(sum);
    }
    if (p.totals.data != nullptr) at(p.totals, item) = sum;
  });
}

}  // namespace

void cumsum(const Tensor& out, const Tensor& in, bool reverse) {
  const Shape parts{in.size(0), ceil_div(in.size(1), scan_part_size), in.size(2)};
  const auto pass = [&](const Tensor& starts, const Tensor& sums, const Tensor& totals) {
    with_compute_type(in.dtype(), [&]<class T>(T) {
      Work work(in.device());
      start(work, "cumsum", cumsum_kernel<T>, threads_for(parts.product()),
            ScanPass<T>{work.reads<T>(in), work.reads<ScanSum<T>>(starts), work.writes<T>(sums),
                        work.writes<ScanSum<T>>(totals), in.size(1), in.size(2), parts[1],
                        parts.product(), reverse});
    });
  };
  Tensor starts;
  if (parts[1] > 1) {
    const Tensor totals =
        empty(parts, {is_floating(in.dtype()) ? DType::f64 : DType::i64, in.device()});
    pass({}, {}, totals);
    starts = empty_like(totals);
    gpu::cumsum(starts, totals, false);
  }
  pass(starts, out, {});
}

}  // namespace troupe::gpu
