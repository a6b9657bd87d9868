// Elementwise formulas and copies. These wait for memory and not for arithmetic, so one kernel for
// each compute type chooses its formula at run time. Every layout and stored type then gives the
// same bits, and each formula is compiled three times in all.

#include <utility>

#include "kernels/kernels.hpp"
#include "kernels/walk.cuh"
#include "troupe/tensor/formulas.hpp"

namespace troupe::gpu {
namespace {

constexpr int max_inputs = 4;
constexpr int no_formula = -1;  // The result is the first input.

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

template <class Bits>
__global__ void move_kernel(const __grid_constant__ Walk<2> walk, Span<Bits> out,
                            Span<const Bits> in) {
  each_item(walk.steps(), [&](int64_t i) {
    const auto runs = walk[i].runs;
    store(out, runs[0], load<Bits>(in, runs[1]));
  });
}

constexpr int tile = 32;
constexpr int tile_rows = block_size / tile;

/// [matrices, rows, columns] from [matrices, columns, rows], both contiguous. A tile turns around
/// in shared memory, so that reads and writes both coalesce.
template <class Bits>
__global__ void transpose_kernel(Span<Bits> out, Span<const Bits> in, int64_t matrices,
                                 int64_t rows, int64_t columns) {
  constexpr int pitch = tile + 1;  // Puts the elements of a column in different banks.
  __shared__ Shared<Bits, tile * pitch> held;
  const auto x = static_cast<int>(threadIdx.x);
  const int64_t down = ceil_div(rows, tile);
  const int64_t across = ceil_div(columns, tile);
  for (int64_t i = blockIdx.x; i < matrices * down * across; i += gridDim.x) {
    const int64_t base = i / (down * across) * rows * columns;
    const int64_t row = i / across % down * tile;
    const int64_t column = i % across * tile;
    for (auto y = static_cast<int>(threadIdx.y); y < tile; y += tile_rows) {
      if (row + x >= rows || column + y >= columns) break;
      held.store(y * pitch + x, at(in, base + (column + y) * rows + row + x));
    }
    __syncthreads();
    for (auto y = static_cast<int>(threadIdx.y); y < tile; y += tile_rows) {
      if (row + y >= rows || column + x >= columns) break;
      at(out, base + (row + y) * columns + column + x) = held.load(x * pitch + y);
    }
    __syncthreads();
  }
}

template <class C>
C number_as(const Operand& number) {
  if (number.dtype() != DType::f64) {
    return static_cast<C>(*reinterpret_cast<const int64_t*>(number.raw_data()));
  }
  return static_cast<C>(*reinterpret_cast<const double*>(number.raw_data()));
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

template <class Bits>
void move_as(const Tensor& out, const Tensor& in) {
  Work work(out.device());
  if (out.is_contiguous() && in.rank() >= 2 && std::min(in.size(-1), in.size(-2)) >= tile / 2 &&
      in.transpose().is_contiguous()) {
    const int64_t rows = out.size(-2);
    const int64_t columns = out.size(-1);
    const int64_t matrices = out.numel() / (rows * columns);
    start(work, "transpose", transpose_kernel<Bits>,
          {matrices * ceil_div(rows, tile) * ceil_div(columns, tile), {tile, tile_rows}},
          work.writes<Bits>(out), work.reads<Bits>(in), matrices, rows, columns);
    return;
  }
  const Walk<2> walk(out.shape(), {out.strides(), in.strides()});
  start(work, "copy", move_kernel<Bits>, threads_for(walk.steps()), walk, work.writes<Bits>(out),
        work.reads<Bits>(in));
}

/// A type that holds every value of `from` that `to` can tell apart.
DType bridge(DType from, DType to) {
  const auto fits_f32 = [](DType dtype) { return is_floating(dtype) && dtype != DType::f64; };
  if (fits_f32(from) || fits_f32(to)) return DType::f32;
  return from == DType::f64 ? DType::f64 : DType::i64;
}

}  // namespace

void map(MapKernel kernel, const Tensor& out, const std::vector<Operand>& inputs) {
  with_compute_type(kernel.compute, [&]<class C>(C) { map_as<C>(kernel, out, inputs); });
}

void convert(const Tensor& out, const Operand& source) {
  if (source.is_tensor() && source.dtype() == out.dtype()) {
    with_bits_type(out.dtype(),
                   [&]<class Bits>(Bits) { move_as<Bits>(out, source.tensor().detach()); });
  } else {
    map({.formula = no_formula, .compute = bridge(source.dtype(), out.dtype())}, out, {source});
  }
}

}  // namespace troupe::gpu
