// Copies within a device. A copy that keeps the type only moves bits, and a conversion is a map.

#include "kernels/kernels.hpp"
#include "kernels/map.cuh"
#include "kernels/walk.cuh"

namespace troupe::gpu {
namespace {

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

/// [matrices, rows, columns] from [matrices, columns, rows], both contiguous. Each tile is
/// transposed in shared memory, so that reads and writes both coalesce.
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

template <class Bits>
void move_as(const Tensor& out, const Tensor& in) {
  Work work(out.device());
  if (out.is_contiguous() && in.is_contiguous()) {
    if (work.is_rehearsal()) return;
    check(cudaMemcpyAsync(work.writes<Bits>(out).data, work.reads<Bits>(in).data, out.bytes(),
                          cudaMemcpyDeviceToDevice, work.stream()),
          "copy");
    return;
  }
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

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.raw_data() == b.raw_data() && a.dtype() == b.dtype() && a.strides() == b.strides();
}

/// A type that holds every value of `from` that `to` can tell apart.
DType bridge(DType from, DType to) {
  const auto fits_f32 = [](DType dtype) { return is_floating(dtype) && dtype != DType::f64; };
  if (fits_f32(from) || fits_f32(to)) return DType::f32;
  return from == DType::f64 ? DType::f64 : DType::i64;
}

}  // namespace

void convert(const Tensor& out, const Operand& source) {
  if (out.numel() == 0 || (source.is_tensor() && is_same_view(out, source.tensor()))) return;
  if (source.is_tensor() && source.dtype() == out.dtype()) {
    with_bits_type(out.dtype(),
                   [&]<class Bits>(Bits) { move_as<Bits>(out, source.tensor().detach()); });
  } else {
    map({.formula = no_formula, .compute = bridge(source.dtype(), out.dtype())}, out, {source});
  }
}

}  // namespace troupe::gpu
