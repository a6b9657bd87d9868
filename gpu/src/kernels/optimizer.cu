#include "kernels/kernels.hpp"
#include "kernels/walk.cuh"

namespace troupe::gpu {
namespace {

__global__ void adamw_kernel(const __grid_constant__ Walk<4> walk, Span<float> parameter,
                             Span<const float> grad, Span<float> mean, Span<float> mean_square,
                             Span<const float> scalars) {
  using Scalar = AdamWArgs::Scalar;
  const auto s = load<float, Scalar::eps + 1>(scalars, {0, Scalar::eps + 1});
  each_item(walk.steps(), [&](int64_t i) {
    const auto runs = walk[i].runs;
    Pack<float> p = load(parameter, runs[0]);
    const Pack<float> unscaled = load(grad, runs[1]);
    Pack<float> m = load(mean, runs[2]);
    Pack<float> v = load(mean_square, runs[3]);
    for (int k = 0; k < pack_size; ++k) {
      const float g = s[Scalar::grad_scale] * unscaled[k];
      m[k] += s[Scalar::rate1] * (g - m[k]);
      v[k] += s[Scalar::rate2] * (g * g - v[k]);
      p[k] = s[Scalar::decay] * p[k] -
             s[Scalar::step_size] * m[k] / (sqrtf(v[k]) * s[Scalar::correction] + s[Scalar::eps]);
    }
    store(parameter, runs[0], p);
    store(mean, runs[2], m);
    store(mean_square, runs[3], v);
  });
}

__global__ void sum_of_squares_kernel(Span<const float> x, int64_t width, int64_t stride,
                                      Span<double> sums) {
  each_row(sums.size, [&](int64_t row) {
    double total = 0;  // Many GPUs are slow in f64, so each pack first adds in f32.
    each_pack(width, [&](int64_t j, int64_t left) {
      float squares = 0;
      for (const float value : load(x, {row * stride + j, left})) squares += value * value;
      total += squares;
    });
    total = team_sum(total);
    if (leads_team()) at(sums, row) = total;
  });
}

}  // namespace

void adamw(const AdamWArgs& args) {
  Work work(args.parameter.device());
  const Walk<4> walk(args.parameter.shape(), {args.parameter.strides(), args.grad.strides(),
                                              args.mean.strides(), args.mean_square.strides()});
  start(work, "AdamW", adamw_kernel, threads_for(walk.steps()), walk,
        work.writes<float>(args.parameter), work.reads<float>(args.grad),
        work.writes<float>(args.mean), work.writes<float>(args.mean_square),
        work.reads<float>(args.scalars));
}

void sum_of_squares(const Tensor& x, const Tensor& out) {
  Work work(x.device());
  start(work, "sum_of_squares", sum_of_squares_kernel, teams_for(x.size(0), x.size(1)),
        work.reads<float>(x), x.size(1), x.stride(0), work.writes<double>(out));
}

}  // namespace troupe::gpu
