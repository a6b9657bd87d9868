// Rotary positions, and both gradients of SwiGLU, each in one pass over memory.

#include "kernels/kernels.hpp"
#include "kernels/walk.cuh"

namespace troupe::gpu {
namespace {

/// The walk covers the first half of each head, and its angles. The partners lie `half` further on.
template <class T>
__global__ void rotate_pairs_kernel(const __grid_constant__ Walk<2> walk, int64_t half, float sign,
                                    Span<const T> x, Span<const float> cosines,
                                    Span<const float> sines, Span<T> out) {
  each_item(walk.steps(), [&](int64_t i) {
    const auto [first, angles] = walk[i].runs;
    const Run second{first.first + half, first.count, first.stride};
    const Pack<float> a = load(x, first);
    const Pack<float> b = load(x, second);
    const Pack<float> c = load(cosines, angles);
    const Pack<float> s = load(sines, angles);
    Pack<float> new_a;
    Pack<float> new_b;
    for (int k = 0; k < pack_size; ++k) {
      new_a[k] = a[k] * c[k] - b[k] * (sign * s[k]);
      new_b[k] = b[k] * c[k] + a[k] * (sign * s[k]);
    }
    store(out, first, new_a);
    store(out, second, new_b);
  });
}

template <class T, int N = 16 / sizeof(T)>
__global__ void swiglu_backward_kernel(const __grid_constant__ Walk<3, N> walk, Span<const T> gate,
                                       Span<const T> up, Span<const T> grad, Span<T> grad_gate,
                                       Span<T> grad_up) {
  each_item(walk.steps(), [&](int64_t i) {
    const auto [of_gate, of_up, dense] = walk[i].runs;
    Pack<float, N> a = load<float, N>(gate, of_gate);
    Pack<float, N> b = load<float, N>(up, of_up);
    const Pack<float, N> g = load<float, N>(grad, dense);
    for (int k = 0; k < N; ++k) {
      const float for_gate = formulas::evaluate<formulas::Swiglu, 0, float>(g[k], a[k], b[k]);
      b[k] = formulas::evaluate<formulas::Swiglu, 1, float>(g[k], a[k], b[k]);
      a[k] = for_gate;
    }
    store(grad_gate, dense, a);
    store(grad_up, dense, b);
  });
}

}  // namespace

void rotate_pairs(const RotationArgs& args, const Tensor& out) {
  const int64_t half = out.size(3) / 2;
  const Walk<2> walk({out.size(0), out.size(1), out.size(2), half},
                     {contiguous_strides(out.shape()), Strides{0, half, 0, 1}});
  with_fused_type(out.dtype(), [&]<class T>(T) {
    Work work(out.device());
    start(work, "rotate_pairs", rotate_pairs_kernel<T>, threads_for(walk.steps()), walk, half,
          args.inverse ? -1.F : 1.F, work.reads<T>(args.x), work.reads<float>(args.cosines),
          work.reads<float>(args.sines), work.writes<T>(out));
  });
}

void swiglu_backward(const Tensor& gate, const Tensor& up, const Tensor& grad,
                     const Tensor& grad_gate, const Tensor& grad_up) {
  with_fused_type(grad.dtype(), [&]<class T>(T) {
    const Walk<3, 16 / sizeof(T)> walk(
        grad.shape(), {gate.strides(), up.strides(), contiguous_strides(grad.shape())});
    Work work(grad.device());
    start(work, "swiglu", swiglu_backward_kernel<T>, threads_for(walk.steps()), walk,
          work.reads<T>(gate), work.reads<T>(up), work.reads<T>(grad), work.writes<T>(grad_gate),
          work.writes<T>(grad_up));
  });
}

}  // namespace troupe::gpu
