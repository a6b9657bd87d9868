// The maps that training spends its time in: all operands are whole 16-byte vectors of f32, or all
// of bf16, or one type converts to the other. Each part of each formula has a kernel of its own,
// which needs few registers and no index arithmetic, and has all its loads in flight at once.

#include <utility>

#include "kernels/elements.cuh"
#include "kernels/kernels.hpp"
#include "kernels/map.cuh"
#include "layout.hpp"
#include "troupe/tensor/formulas.hpp"

namespace troupe::gpu {
namespace {

struct Identity : formulas::Formula<1, formulas::Domain::number> {
  template <class T>
  TROUPE_ANYWHERE static T value(T x) {
    return x;
  }
};

/// From elements of type `In` to those of type `Out`.
template <class In, class Out = In>
struct DenseMap {
  static constexpr int n = 16 / static_cast<int>(std::min(sizeof(In), sizeof(Out)));

  struct Input {
    Span<const Vector<In, n>> vectors;  // Null for a number.
    float number;

    __device__ Vector<In, n> fetch(int64_t i) const {
      return vectors.data != nullptr ? at(vectors, i) : Vector<In, n>{};
    }
    __device__ float choose(In fetched) const {
      return vectors.data != nullptr ? cast<float>(fetched) : number;
    }
  };

  Span<Vector<Out, n>> out;
  std::array<Input, max_inputs> inputs;
};

template <class Map, class F, int Part, int... I>
__global__ void dense_map_kernel(Map map) {
  each_item(map.out.size, [&](int64_t i) {
    const std::array x{map.inputs[I].fetch(i)...};
    std::remove_pointer_t<decltype(map.out.data)> result;
    for (int k = 0; k < Map::n; ++k) {
      result.items[k] = cast<typename decltype(result.items)::value_type>(
          formulas::evaluate<F, Part, float>(map.inputs[I].choose(x[I].items[k])...));
    }
    at(map.out, i) = result;
  });
}

template <class Map>
using DenseKernel = void (*)(Map);

/// Null where `F` has no such part, and for predicates, which write booleans.
template <class Map, class F, int Part, int... I>
DenseKernel<Map> dense_part(std::integer_sequence<int, I...> /*inputs*/) {
  if constexpr (F::domain == formulas::Domain::predicate ||
                std::is_void_v<decltype(formulas::evaluate<F, Part, float>(float{I}...))>) {
    return nullptr;
  } else {
    return dense_map_kernel<Map, F, Part, I...>;
  }
}

template <class Map, class F>
std::array<DenseKernel<Map>, 4> dense_parts() {
  const std::make_integer_sequence<int, F::arity + 1> with_gradient;
  return {dense_part<Map, F, MapKernel::value>(std::make_integer_sequence<int, F::arity>{}),
          dense_part<Map, F, 0>(with_gradient), dense_part<Map, F, 1>(with_gradient),
          dense_part<Map, F, 2>(with_gradient)};
}

template <class Map, class... Fs>
DenseKernel<Map> dense_kernel(MapKernel kernel, formulas::List<Fs...> /*all*/) {
  static const std::array table{dense_parts<Map, Identity>(), dense_parts<Map, Fs>()...};
  return table[kernel.formula - no_formula][kernel.part - MapKernel::value];
}

template <class In, class Out>
bool start_dense(DenseKernel<DenseMap<In, Out>> kernel, const Tensor& out,
                 const std::vector<Operand>& inputs, DType input_type) {
  using Map = DenseMap<In, Out>;
  const auto is_dense = [](const Tensor& x) { return x.is_contiguous() && alignment(x) >= 16; };
  const auto fits = [&](const Operand& x) {
    return !x.is_tensor() || (x.dtype() == input_type && is_dense(x.tensor()));
  };
  if (kernel == nullptr || out.numel() % Map::n != 0 || !is_dense(out) ||
      !std::ranges::all_of(inputs, fits)) {
    return false;
  }
  Work work(out.device());
  Map map{work.writes<Vector<Out, Map::n>>(out), {}};
  for (size_t i = 0; i < inputs.size(); ++i) {
    map.inputs[i] = {work.reads<Vector<In, Map::n>>(inputs[i].tensor()),
                     inputs[i].is_tensor() ? 0 : number_as<float>(inputs[i])};
  }
  start(work, "map", kernel, threads_for(map.out.size), map);
  return true;
}

template <class Same, class Other>
bool start_dense_to(MapKernel kernel, const Tensor& out, const std::vector<Operand>& inputs,
                    DType other) {
  if (kernel.formula == no_formula && inputs[0].dtype() == other) {
    using Conversion = DenseMap<Other, Same>;
    return start_dense<Other, Same>(dense_map_kernel<Conversion, Identity, MapKernel::value, 0>,
                                    out, inputs, other);
  }
  return start_dense<Same, Same>(dense_kernel<DenseMap<Same>>(kernel, formulas::All{}), out, inputs,
                                 out.dtype());
}

}  // namespace

bool try_dense_map(MapKernel kernel, const Tensor& out, const std::vector<Operand>& inputs) {
  if (kernel.compute != DType::f32) return false;
  if (out.dtype() == DType::f32) {
    return start_dense_to<float, __nv_bfloat16>(kernel, out, inputs, DType::bf16);
  }
  return out.dtype() == DType::bf16 &&
         start_dense_to<__nv_bfloat16, float>(kernel, out, inputs, DType::f32);
}

}  // namespace troupe::gpu
