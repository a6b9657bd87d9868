// Elementwise formulas, for any layouts and stored types. One kernel for each compute type chooses
// its formula at run time, since a kernel for each mix would take too long to compile.

#include <utility>

#include "kernels/kernels.hpp"
#include "kernels/map.cuh"
#include "kernels/walk.cuh"
#include "troupe/tensor/formulas.hpp"

namespace troupe::gpu {
namespace {

template <class C>
struct MapInput {
  Untyped<const std::byte> elements;  // Null for a number.
  C number;
};

template <class C, int N>
using InputPacks = std::array<Pack<C, N>, max_inputs>;

/// Replaces the first input with the result.
template <class F, int Part, class C, int N, int... I>
__device__ void apply_part(InputPacks<C, N>& x, std::integer_sequence<int, I...> /*inputs*/) {
  if constexpr (!std::is_void_v<decltype(formulas::evaluate<F, Part, C>(x[I][0]...))>) {
    for (int i = 0; i < N; ++i) x[0][i] = formulas::evaluate<F, Part, C>(x[I][i]...);
  }
}

template <class F, class C, int N>
__device__ void apply_formula(int part, InputPacks<C, N>& x) {
  using Operands = std::make_integer_sequence<int, F::arity>;
  if constexpr (std::is_floating_point_v<C>) {
    using WithGradient = std::make_integer_sequence<int, F::arity + 1>;
    if (part == MapKernel::value) {
      apply_part<F, MapKernel::value, C, N>(x, Operands{});
    } else if (part == 0) {
      apply_part<F, 0, C, N>(x, WithGradient{});
    } else if (part == 1) {
      apply_part<F, 1, C, N>(x, WithGradient{});
    } else {
      apply_part<F, 2, C, N>(x, WithGradient{});
    }
  } else if constexpr (F::domain != formulas::Domain::real) {
    apply_part<F, MapKernel::value, C, N>(x, Operands{});
  }
}

template <class C, int N, class... Fs>
__device__ void apply(MapKernel kernel, InputPacks<C, N>& x, formulas::List<Fs...> /*all*/) {
  int position = 0;
  static_cast<void>(
      ((kernel.formula == position++ && (apply_formula<Fs, C, N>(kernel.part, x), true)) || ...));
}

template <class C, int N>
__global__ void map_kernel(MapKernel kernel, const __grid_constant__ Walk<1 + max_inputs, N> walk,
                           Untyped<std::byte> out,
                           const __grid_constant__ std::array<MapInput<C>, max_inputs> inputs) {
  each_item(walk.steps(), [&](int64_t i) {
    const auto runs = walk[i].runs;
    const auto fetch = [&](const MapInput<C>& input, Run run) {
      if (input.elements.bytes.data != nullptr) {
        return input.elements.visit([&](auto from) { return load<C, N>(from, run); });
      }
      Pack<C, N> same;
      for (C& value : same) value = input.number;
      return same;
    };
    InputPacks<C, N> x{fetch(inputs[0], runs[1]), fetch(inputs[1], runs[2]),
                       fetch(inputs[2], runs[3]), fetch(inputs[3], runs[4])};
    apply<C, N>(kernel, x, formulas::All{});
    out.visit([&](auto to) { store(to, runs[0], x[0]); });
  });
}

template <class C>
void map_as(MapKernel kernel, const Tensor& out, const std::vector<Operand>& operands) {
  constexpr int n =
      std::is_same_v<C, float> ? pack_size : 1;  // 64 bits are for checks and indices.
  Work work(out.device());
  std::array<MapInput<C>, max_inputs> inputs{};
  std::array<Strides, 1 + max_inputs> strides{out.strides()};
  for (size_t i = 0; i < operands.size(); ++i) {
    if (const Tensor& x = operands[i].tensor(); x.defined()) {
      inputs[i].elements = {work.reads<std::byte>(x), x.dtype()};
      strides[1 + i] = x.strides();
    } else {
      inputs[i].number = number_as<C>(operands[i]);
    }
  }
  const Walk<1 + max_inputs, n> walk(out.shape(), strides);
  start(work, "map", map_kernel<C, n>, threads_for(walk.steps()), kernel, walk,
        Untyped<std::byte>{work.writes<std::byte>(out), out.dtype()}, inputs);
}

}  // namespace

void map(MapKernel kernel, const Tensor& out, const std::vector<Operand>& inputs) {
  if (out.numel() == 0 || try_dense_map(kernel, out, inputs)) return;
  with_compute_type(kernel.compute, [&]<class C>(C) { map_as<C>(kernel, out, inputs); });
}

}  // namespace troupe::gpu
