// LayerNorm and RMSNorm. A team passes over its row several times, and finds it in the cache.

#include "kernels/elements.cuh"
#include "kernels/kernels.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::gpu {
namespace {

template <class T>
struct NormRows {
  Span<const T> x;
  Span<const float> weight;
  int64_t rows, width;
  bool centred;

  NormRows(Work& work, const NormArgs& args)
      : x(work.reads<T>(args.x)),
        weight(work.reads<float>(args.weight)),
        rows(args.x.size(0)),
        width(args.x.size(1)),
        centred(args.centred) {}

  __device__ float mean_of(float part) const { return team_sum(part) / static_cast<float>(width); }

  /// (x - mean) * scale, and 0 past the row's end.
  __device__ Pack<float> normalized(Run run, float mean, float scale) const {
    Pack<float> z = load(x, run, mean);
    for (float& value : z) value = (value - mean) * scale;
    return z;
  }
};

template <class T, class Out>
__global__ void norm_kernel(NormRows<T> in, Span<const float> bias, float eps, Span<Out> out,
                            Span<float> statistics) {
  each_row(in.rows, [&](int64_t row) {
    const int64_t first = row * in.width;
    float mean = 0;
    if (in.centred) {
      each_pack(in.width, [&](int64_t j, int64_t left) {
        for (const float value : load(in.x, {first + j, left})) mean += value;
      });
      mean = in.mean_of(mean);
    }
    float squares = 0;
    each_pack(in.width, [&](int64_t j, int64_t left) {
      for (const float z : in.normalized({first + j, left}, mean, 1)) squares += z * z;
    });
    const float scale = 1 / sqrtf(in.mean_of(squares) + eps);

    each_pack(in.width, [&](int64_t j, int64_t left) {
      Pack<float> z = in.normalized({first + j, left}, mean, scale);
      const Pack<float> gain = load(in.weight, {j, left});
      const Pack<float> shift = load(bias, {j, bias.size > 0 ? left : 0});
      for (int k = 0; k < pack_size; ++k) z[k] = z[k] * gain[k] + shift[k];
      store(out, {first + j, left}, z);
    });
    if (leads_team()) store(statistics, {2 * row, 2}, Pack<float, 2>{mean, scale});
  });
}

// With z the normalized x, and g its gradient: grad_x = scale * (g - mean(g) - z * mean(g z)).
template <class T, class Out>
__global__ void norm_grad_x_kernel(NormRows<T> in, Span<const float> statistics,
                                   Span<const Out> grad, Span<T> grad_x) {
  each_row(in.rows, [&](int64_t row) {
    const int64_t first = row * in.width;
    const float mean = at(statistics, 2 * row);
    const float scale = at(statistics, 2 * row + 1);
    const auto grad_z = [&](int64_t j, int64_t left) {
      Pack<float> g = load(grad, {first + j, left});
      const Pack<float> gain = load(in.weight, {j, left});
      for (int k = 0; k < pack_size; ++k) g[k] *= gain[k];
      return g;
    };

    float sum_g = 0;
    float sum_gz = 0;
    each_pack(in.width, [&](int64_t j, int64_t left) {
      const Pack<float> g = grad_z(j, left);
      const Pack<float> z = in.normalized({first + j, left}, mean, scale);
      for (int k = 0; k < pack_size; ++k) {
        sum_g += g[k];
        sum_gz += g[k] * z[k];
      }
    });
    const float mean_g = in.centred ? in.mean_of(sum_g) : 0;
    const float mean_gz = in.mean_of(sum_gz);

    each_pack(in.width, [&](int64_t j, int64_t left) {
      Pack<float> g = grad_z(j, left);
      const Pack<float> z = in.normalized({first + j, left}, mean, scale);
      for (int k = 0; k < pack_size; ++k) g[k] = scale * (g[k] - mean_g - z[k] * mean_gz);
      store(grad_x, {first + j, left}, g);
    });
  });
}

constexpr int64_t rows_per_group = 16;

/// A thread sums a pack of columns down a group of rows, into [groups, 2, width].
template <class T, class Out>
__global__ void norm_grad_affine_kernel(NormRows<T> in, Span<const float> statistics,
                                        Span<const Out> grad, Span<float> partial) {
  const int64_t packs = ceil_div(in.width, pack_size);
  each_item(ceil_div(in.rows, rows_per_group) * packs, [&](int64_t i) {
    const int64_t group = i / packs;
    const int64_t column = i % packs * pack_size;
    const int64_t left = in.width - column;
    const int64_t end = std::min(in.rows, (group + 1) * rows_per_group);
    Pack<float> grad_weight{};
    Pack<float> grad_bias{};
    for (int64_t row = group * rows_per_group; row < end; ++row) {
      const Run run{row * in.width + column, left};
      const Pack<float> g = load(grad, run);
      const Pack<float> z =
          in.normalized(run, at(statistics, 2 * row), at(statistics, 2 * row + 1));
      for (int k = 0; k < pack_size; ++k) {
        grad_weight[k] += g[k] * z[k];
        grad_bias[k] += g[k];
      }
    }
    store(partial, {2 * group * in.width + column, left}, grad_weight);
    store(partial, {(2 * group + 1) * in.width + column, left}, grad_bias);
  });
}

/// Calls `f(T{}, Out{})` with the types that store a norm's input and its result.
template <class F>
void with_norm_types(DType input, DType result, const F& f) {
  if (input != result) {
    f(float{}, __nv_bfloat16{});
  } else {
    with_fused_type(input, [&](auto same) { f(same, same); });
  }
}

}  // namespace

void norm(const NormArgs& args, const Tensor& bias, const Tensor& out) {
  with_norm_types(args.x.dtype(), out.dtype(), [&]<class T, class Out>(T, Out) {
    Work work(out.device());
    start(work, "norm", norm_kernel<T, Out>, teams_for(out.size(0), out.size(1)),
          NormRows<T>(work, args), work.reads<float>(bias), static_cast<float>(args.eps),
          work.writes<Out>(out), work.writes<float>(args.statistics));
  });
}

void norm_backward(const NormArgs& args, const Tensor& grad, const Tensor& grad_x,
                   const Tensor& grad_affine) {
  const int64_t width = grad.size(1);
  with_norm_types(args.x.dtype(), grad.dtype(), [&]<class T, class Out>(T, Out) {
    Work work(grad.device());
    start(work, "norm", norm_grad_x_kernel<T, Out>, teams_for(grad.size(0), width),
          NormRows<T>(work, args), work.reads<float>(args.statistics), work.reads<Out>(grad),
          work.writes<T>(grad_x));
  });
  if (!grad_affine.defined()) return;

  const int64_t groups = ceil_div(grad.size(0), rows_per_group);
  const Tensor partial = empty({1, groups, 2 * width}, grad.device());
  with_norm_types(args.x.dtype(), grad.dtype(), [&]<class T, class Out>(T, Out) {
    Work work(grad.device());
    start(work, "norm", norm_grad_affine_kernel<T, Out>,
          threads_for(groups * ceil_div(width, pack_size)), NormRows<T>(work, args),
          work.reads<float>(args.statistics), work.reads<Out>(grad), work.writes<float>(partial));
  });
  reduce(Reduction::sum, grad_affine.view({1, -1}), partial);
}

}  // namespace troupe::gpu
