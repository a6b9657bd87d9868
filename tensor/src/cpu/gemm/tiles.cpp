// A *tile* of results stays in registers while it gains one term at a time: six numbers of `a`,
// each times a few vectors of `b`. A lane holds one result from start to end, so the vector width
// decides only how many results are computed at once.

#include "cpu/gemm/tiles.hpp"

#include <cstddef>
#include <utility>

#include "cpu/blocking.hpp"
#include "cpu/simd/targets.hpp"
#include "troupe/tensor/quantize.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/tiles.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {
namespace {

// clang-format off
#include "cpu/simd/lanes.inc"
#include "cpu/gemm/widen.inc"
#if HWY_TARGET == HWY_AVX3
#include "cpu/gemm/pairs.inc"
#endif
// clang-format on

// A tile takes three quarters of the registers: AVX2 has 16, and AVX-512 and NEON have 32.
constexpr int tile_vectors = TROUPE_IS_PLAIN ? 1 : HWY_TARGET == HWY_AVX2 ? 2 : 4;
constexpr int64_t panel_width = tile_vectors * width;

template <int Rows, int Vectors>
using Sums = std::array<std::array<Lanes, Vectors>, Rows>;

#include "cpu/gemm/few_rows.inc"

struct SingleTerms {
  static HWY_INLINE Lanes add(Lanes a, Lanes b, Lanes sum) { return fused(a, b, sum); }
};

template <class Terms, int Rows, int Vectors>
HWY_INLINE Sums<Rows, Vectors> add_terms(const Matrix<float>& a, int64_t first_row,
                                         const Matrix<float>& b) {
  Sums<Rows, Vectors> sums{};
  const float* numbers = a.row(first_row);
  const int64_t terms = b.rows;
  // Not unrolled, since GCC would then spill the sums, and the loop costs nothing beside them.
  for (int64_t k = 0; k < terms; ++k) {
    std::array<Lanes, Vectors> across{};
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) across[v] = Whole{v * width}.load(b.row(k));
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const Lanes down = hn::Set(tag, numbers[i * a.row_stride + k * a.column_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[i][v] = Terms::add(down, across[v], sums[i][v]);
    }
  }
  return sums;
}

/// Writes rows of sums whose last vector reaches past the result's last column.
HWY_NOINLINE void write_ragged(const Result& result, const float* sums) {
  for (int64_t i = 0; i < result.out.rows; ++i, sums += panel_width) {
    each(result.out.columns, [&](auto at) HWY_ATTR {
      const Lanes start = result.start.data != nullptr ? at.load(result.start.row(i)) : 0;
      at.store(result.out.row(i), fused(at.load(sums), result.scale, start));
    });
  }
}

template <class Terms, int Rows, int Vectors>
HWY_NOINLINE void multiply_tile(const Result& result, const Matrix<float>& a,
                                const Matrix<float>& b, int64_t first_row) {
  const Sums<Rows, Vectors> sums = add_terms<Terms, Rows, Vectors>(a, first_row, b);
  const auto [out, start, factor] = result;
  if (out.columns < Vectors * width) {
    std::array<float, Rows * panel_width> kept;
#pragma GCC unroll 24
    for (int n = 0; n < Rows * Vectors; ++n) {
      const auto [i, v] = std::pair(n / Vectors, n % Vectors);
      Whole{v * width}.store(&kept[i * panel_width], sums[i][v]);
    }
    write_ragged(result.part(first_row, 0, Rows, panel_width), kept.data());
    return;
  }
  static constexpr std::array<float, panel_width> zeros{};
  const Lanes scale = hn::Set(tag, factor);
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
    const float* earlier = start.data != nullptr ? start.row(first_row + i) : zeros.data();
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Whole at{v * width};
      at.store(out.row(first_row + i), fused(sums[i][v], scale, at.load(earlier)));
    }
  }
}

/// Indexed by (vectors - 1) * tile_height + rows - 1.
template <class Terms>
constexpr auto tiles = []<int... N>(std::integer_sequence<int, N...>) {
  return std::array{multiply_tile<Terms, N % tile_height + 1, N / tile_height + 1>...};
}(std::make_integer_sequence<int, tile_height * tile_vectors>{});

template <class Terms>
void multiply_panel(const Result& result, const Matrix<float>& a, const Matrix<float>& b,
                    Prefetcher& next) {
  const Matrix<float> out = result.out;
  const auto* const kernels = &tiles<Terms>[(out.columns - 1) / width * tile_height];
  for (int64_t first = 0; first < out.rows;) {
    // The last two tiles share their rows evenly, since a low one waits for its own sums.
    const int64_t left = out.rows - first;
    const int64_t rows = left <= tile_height ? left : std::min(tile_height, (left + 1) / 2);
    for (int64_t i = first + rows; i < std::min(first + rows + tile_height, out.rows); ++i) {
      for (int64_t j = 0; j < out.columns; j += 16) __builtin_prefetch(out.row(i) + j, 1);
      __builtin_prefetch(out.row(i) + out.columns - 1, 1);
    }
    next.fetch_some();
    kernels[rows - 1](result, a, b, first);
    first += rows;
  }
}

const PairKernels* pair_kernels() {
#if HWY_TARGET == HWY_AVX3
  static constexpr PairKernels instance{pair_rows, pair_columns, multiply_panel<PairedTerms>};
  if (pairs_are_faster()) return &instance;
#endif
  return nullptr;
}

const TileKernels* kernels() {
  static const TileKernels instance{
      width, panel_width, widen, multiply_panel<SingleTerms>, multiply_few_rows, pair_kernels()};
  return &instance;
}

}  // namespace
}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(kernels);

const TileKernels& tile_kernels() { return *HWY_DYNAMIC_DISPATCH(kernels)(); }

}  // namespace troupe::cpu
#endif
