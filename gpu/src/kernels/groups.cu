// Products by groups of rows. cuBLAS needs each product's sizes on the host, and these are known
// only on the device.

#include "kernels/elements.cuh"
#include "kernels/kernels.hpp"

namespace troupe::gpu {
namespace {

/// A thread for each group counts the choices of the groups before it, and then places its own.
__global__ void sort_into_groups_kernel(Span<const int64_t> keys, int64_t per_chooser,
                                        Span<int64_t> choices, Span<int64_t> choosers,
                                        Span<int64_t> ends, Fault* fault) {
  each_item(ends.size, [&](int64_t group) {
    int64_t row = 0;
    for (int64_t i = 0; i < keys.size; ++i) {
      const int64_t key = at(keys, i);
      if (group == 0) expect_index(fault, Fault::Kind::index, key, ends.size);
      row += key < group ? 1 : 0;
    }
    for (int64_t i = 0; i < keys.size; ++i) {
      if (at(keys, i) != group) continue;
      at(choices, row) = i;
      at(choosers, row++) = i / per_chooser;
    }
    at(ends, group) = row;
  });
}

/// A matrix for each group. It is either one of a stack, or the group's rows of one matrix.
template <class T>
struct GroupMatrices {
  Span<T> elements;
  int64_t row_stride, column_stride;
  int64_t group_stride = 0, first_row_stride = 0;

  __device__ T& operator()(int64_t group, int64_t first_row, int64_t i, int64_t j) const {
    return at(elements, group * group_stride + first_row * first_row_stride + i * row_stride +
                            j * column_stride);
  }
};

/// out = start + a b for each group, with `a` [m, k] and `b` [k, n]. A size of 0 stands for the
/// number of the group's rows.
struct GroupedProducts {
  GroupMatrices<float> out;
  GroupMatrices<const float> start, a, b;
  int64_t m, k, n;
  Span<const int64_t> ends;
  int64_t rows;
  bool rounded;
};

// A block computes a tile of the result, and each of its threads a square of that.
constexpr int group_tile = 64;
constexpr int group_square = 4;
constexpr int group_side = group_tile / group_square;
constexpr int group_terms = 16;

/// One group's product, and a tile of its result.
struct GroupTile {
  int64_t group, first_row, m, k;
  int64_t top, left;

  /// Zero past the matrices' edges.
  __device__ float a(const GroupedProducts& p, int i, int64_t term) const {
    return term < k && top + i < m ? p.a(group, first_row, top + i, term) : 0.F;
  }
  __device__ float b(const GroupedProducts& p, int64_t term, int j) const {
    const float weight = term < k && left + j < p.n ? p.b(group, first_row, term, left + j) : 0.F;
    return p.rounded ? cast<float>(cast<__nv_bfloat16>(weight)) : weight;
  }
  __device__ void finish(const GroupedProducts& p, int i, int j, float sum) const {
    if (top + i >= m || left + j >= p.n) return;
    if (p.start.elements.data != nullptr) sum += p.start(group, first_row, top + i, left + j);
    p.out(group, first_row, top + i, left + j) = sum;
  }
};

__device__ void multiply_group_tile(const GroupedProducts& p, const GroupTile& tile) {
  __shared__ Shared<float, group_tile * group_terms> a;
  __shared__ Shared<float, group_tile * group_terms> b;
  const int x = static_cast<int>(threadIdx.x);
  const int y = static_cast<int>(threadIdx.y);
  std::array<Pack<float, group_square>, group_square> sums{};
  for (int64_t done = 0; done < tile.k; done += group_terms) {
    for (int i = y; i < group_tile; i += group_side) {
      a.store(x * group_tile + i, tile.a(p, i, done + x));
      b.store(x * group_tile + i, tile.b(p, done + x, i));
    }
    __syncthreads();
    for (int term = 0; term < group_terms; ++term) {
      for (int i = 0; i < group_square; ++i) {
        const float factor = a.load(term * group_tile + i * group_side + y);
        for (int j = 0; j < group_square; ++j) {
          sums[i][j] += factor * b.load(term * group_tile + j * group_side + x);
        }
      }
    }
    __syncthreads();
  }
  for (int i = 0; i < group_square; ++i) {
    for (int j = 0; j < group_square; ++j) {
      tile.finish(p, i * group_side + y, j * group_side + x, sums[i][j]);
    }
  }
}

__global__ void grouped_products_kernel(const __grid_constant__ GroupedProducts p) {
  const int64_t across = ceil_div(p.n, group_tile);
  for (int64_t item = blockIdx.x; item < p.ends.size * across; item += gridDim.x) {
    const int64_t group = item / across;
    const int64_t first = std::clamp<int64_t>(group == 0 ? 0 : at(p.ends, group - 1), 0, p.rows);
    const int64_t count = std::clamp(at(p.ends, group), first, p.rows) - first;
    const int64_t m = p.m == 0 ? count : p.m;
    for (int64_t top = 0; top < m; top += group_tile) {
      multiply_group_tile(
          p, {group, first, m, p.k == 0 ? count : p.k, top, item % across * group_tile});
    }
  }
}

template <class T>
GroupMatrices<T> rows_by_group(Span<T> elements, const Tensor& x) {
  return {elements, x.stride(0), 1, 0, x.stride(0)};
}

template <class T>
GroupMatrices<T> stack_of(Span<T> elements, const Tensor& x) {
  return {elements, x.stride(1), x.stride(2), x.stride(0)};
}

void start_grouped_products(const Work& work, const GroupedProducts& products) {
  start(work, "grouped product", grouped_products_kernel,
        {products.ends.size * ceil_div(products.n, group_tile), {group_side, group_side}},
        products);
}

}  // namespace

void sort_into_groups(const Tensor& choices, const Groups& groups) {
  Work work(choices.device());
  start(work, "sort_into_groups", sort_into_groups_kernel, threads_for(groups.ends.numel()),
        work.reads<int64_t>(choices), choices.size(1), work.writes<int64_t>(groups.choices),
        work.writes<int64_t>(groups.choosers), work.writes<int64_t>(groups.ends), work.fault());
}

void grouped_product(const GroupedProductArgs& args) {
  Work work(args.out.device());
  const Tensor weights = args.transposed ? args.weights.transpose() : args.weights;
  start_grouped_products(work, {.out = rows_by_group(work.writes<float>(args.out), args.out),
                                .start = rows_by_group(work.reads<float>(args.start), args.out),
                                .a = rows_by_group(work.reads<float>(args.rows), args.rows),
                                .b = stack_of(work.reads<float>(weights), weights),
                                .m = 0,
                                .k = args.rows.size(1),
                                .n = args.out.size(1),
                                .ends = work.reads<int64_t>(args.ends),
                                .rows = args.rows.size(0),
                                .rounded = args.rounded});
}

void grouped_outer_product(const Tensor& sums, const Tensor& a, const Tensor& b, const Tensor& ends,
                           bool accumulate) {
  Work work(sums.device());
  auto columns = rows_by_group(work.reads<float>(a), a);
  std::swap(columns.row_stride, columns.column_stride);
  start_grouped_products(work,
                         {.out = stack_of(work.writes<float>(sums), sums),
                          .start = stack_of(work.reads<float>(accumulate ? sums : Tensor()), sums),
                          .a = columns,
                          .b = rows_by_group(work.reads<float>(b), b),
                          .m = a.size(1),
                          .k = 0,
                          .n = b.size(1),
                          .ends = work.reads<int64_t>(ends),
                          .rows = a.size(0),
                          .rounded = false});
}

}  // namespace troupe::gpu
