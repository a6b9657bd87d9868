#include "kernels/elements.cuh"
#include "kernels/kernels.hpp"

namespace troupe::gpu {
namespace {

__global__ void set_condition_kernel(cudaGraphConditionalHandle condition,
                                     Span<const bool> predicate) {
  cudaGraphSetConditional(condition, at(predicate, 0) ? 1 : 0);
}

}  // namespace

void set_condition(cudaGraphConditionalHandle condition, const Tensor& predicate) {
  Work work(predicate.device());
  start(work, "cond", set_condition_kernel, {1, 1}, condition, work.reads<bool>(predicate));
}

}  // namespace troupe::gpu
