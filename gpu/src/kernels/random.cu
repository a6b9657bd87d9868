#include "kernels/kernels.hpp"
#include "kernels/random.cuh"
#include "kernels/walk.cuh"
#include "troupe/tensor/formulas.hpp"

namespace troupe::gpu {
namespace {

__global__ void random_kernel(const __grid_constant__ Walk<1> walk, Untyped<std::byte> out,
                              Draw draw, bool normal, float scale, float shift) {
  each_item(walk.steps(), [&](int64_t i) {
    const auto step = walk[i];
    Pack<float> x = draw.uniform(normal ? 2 * step.position : step.position);
    if (normal) {
      using formulas::BoxMuller;
      const Pack<float> y = draw.uniform(2 * step.position + pack_size);
      x = {BoxMuller::value(x[0], x[1]), BoxMuller::value(x[2], x[3]), BoxMuller::value(y[0], y[1]),
           BoxMuller::value(y[2], y[3])};
    }
    for (float& number : x) number = fmaf(scale, number, shift);
    out.visit([&](auto to) { store(to, step.runs[0], x); });
  });
}

}  // namespace

void random(const Tensor& out, const RandomDraw& draw, Distribution distribution) {
  Work work(out.device());
  const Walk<1> walk(out.shape(), {out.strides()});
  start(work, "random", random_kernel, threads_for(walk.steps()), walk,
        Untyped<std::byte>{work.writes<std::byte>(out), out.dtype()},
        Draw{work.reads<uint64_t>(draw.key), draw.call},
        distribution.kind == Distribution::Kind::normal, static_cast<float>(distribution.scale),
        static_cast<float>(distribution.shift));
}

}  // namespace troupe::gpu
