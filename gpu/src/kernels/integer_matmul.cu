// cuBLAS has no products of i64. They are for checks and not for speed.

#include "kernels/kernels.hpp"
#include "kernels/walk.cuh"

namespace troupe::gpu {
namespace {

__global__ void integer_matmul_kernel(const __grid_constant__ Walk<3, 1> walk, Span<int64_t> out,
                                      Span<const int64_t> a, Span<const int64_t> b, int64_t depth,
                                      int64_t a_stride, int64_t b_stride, bool accumulate) {
  each_item(walk.steps(), [&](int64_t i) {
    const auto runs = walk[i].runs;
    int64_t sum = accumulate ? at(out, runs[0].first) : 0;
    for (int64_t k = 0; k < depth; ++k) {
      sum += at(a, runs[1].first + k * a_stride) * at(b, runs[2].first + k * b_stride);
    }
    at(out, runs[0].first) = sum;
  });
}

}  // namespace

void integer_matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  Strides rows = a.strides();
  Strides columns = b.strides();
  rows[out.rank() - 1] = columns[out.rank() - 2] = 0;
  Work work(out.device());
  const Walk<3, 1> walk(out.shape(), {out.strides(), rows, columns});
  start(work, "matmul", integer_matmul_kernel, threads_for(walk.steps()), walk,
        work.writes<int64_t>(out), work.reads<int64_t>(a), work.reads<int64_t>(b), a.size(-1),
        a.stride(-1), b.stride(-2), accumulate);
}

}  // namespace troupe::gpu
