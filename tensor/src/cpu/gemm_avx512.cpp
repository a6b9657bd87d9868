// The f32 matrix product for AVX-512, shaped for a microbatch: few rows, against a weight or a
// weight's gradient that is in no cache. oneDNN stops computing while it fetches and packs such a
// matrix. Here the next panel is fetched a few lines at a time, between the multiplications.
//
// Both operands are packed into strips of [depth, 16]. A tile of 8 by 48 results stays in
// registers, its panel of `b` in the first-level cache, and a block of `a` in the second. A result
// adds its terms in order, in runs of `depth`, so its bits depend on neither layouts nor threads.

#include <algorithm>
#include <array>

#include "cpu/gemm.hpp"
#include "cpu/parallel.hpp"
#include "troupe/tensor/creation.hpp"

#ifdef __x86_64__

#include <immintrin.h>

// GCC 12 warns about the intrinsics' own undefined operands (its bug 105593).
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define TROUPE_AVX512 __attribute__((target("avx512f,avx512dq")))

namespace troupe::cpu {
namespace {

using Floats = Matrix<float>;
using Vector = float __attribute__((vector_size(64)));

constexpr int64_t lanes = 16;
constexpr int64_t depth = 128;
constexpr int64_t strip = depth * lanes;
constexpr int64_t tile_rows = 8;
constexpr int64_t panel_width = 3 * lanes;
constexpr int64_t block_strips = 48;  // 384 KiB of `a`

int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

/// At most `rows` by `columns`, from element (i, j). A matrix without data stays so.
Floats part(const Floats& x, int64_t i, int64_t j, int64_t rows, int64_t columns) {
  if (x.data == nullptr) return x;
  return {&x(i, j), std::min(rows, x.rows - i), std::min(columns, x.columns - j), x.row_stride,
          x.column_stride};
}

__mmask16 first_lanes(int64_t count) { return (1U << std::min(count, lanes)) - 1; }

// -- Packing -------------------------------------------------------------------------------------

/// From 16 runs of 8 elements, `stride` apart, to 8 rows of a strip.
TROUPE_AVX512 void transpose_into(float* out, const float* x, int64_t stride) {
  std::array<Vector, 8> v;
  std::array<Vector, 8> pairs;
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    const float* run = x + (i + (i & 4)) * stride;
    v[i] = _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_loadu_ps(run)),
                              _mm256_loadu_ps(run + 4 * stride), 1);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm512_unpacklo_ps(v[i], v[i + 1]);
    pairs[i + 1] = _mm512_unpackhi_ps(v[i], v[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    const int from = (i & 4) + i % 4 / 2;
    v[i] = _mm512_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    v[i + 1] = _mm512_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    _mm512_store_ps(out + i * lanes, _mm512_shuffle_f32x4(v[i], v[i + 4], 0x88));
    _mm512_store_ps(out + (i + 4) * lanes, _mm512_shuffle_f32x4(v[i], v[i + 4], 0xDD));
  }
}

TROUPE_AVX512 void pack_rows(float* out, Floats x) {
  const int64_t whole = x.columns / lanes;
  const __mmask16 rest = first_lanes(x.columns % lanes);
  for (int64_t k = 0; k < x.rows; ++k, out += lanes) {
    const float* row = x.row(k);
    for (int64_t s = 0; s < whole; ++s) {
      _mm512_store_ps(out + s * strip, _mm512_loadu_ps(row + s * lanes));
    }
    if (rest != 0) {
      _mm512_store_ps(out + whole * strip, _mm512_maskz_loadu_ps(rest, row + whole * lanes));
    }
  }
}

TROUPE_AVX512 __attribute__((flatten)) void pack_columns(float* out, Floats x) {
  for (int64_t j = 0; j < x.columns; j += lanes, out += strip) {
    const int64_t width = std::min(lanes, x.columns - j);
    int64_t k = 0;
    for (; width == lanes && k + 8 <= x.rows; k += 8) {
      transpose_into(out + k * lanes, &x(k, j), x.column_stride);
    }
    for (; k < x.rows; ++k) {
      _mm512_store_ps(out + k * lanes, _mm512_setzero_ps());
      for (int64_t i = 0; i < width; ++i) out[k * lanes + i] = x(k, j + i);
    }
  }
}

/// `x` has at most `depth` rows. Its last strip is filled up with zeros.
void pack(float* out, const Floats& x) {
  (x.column_stride == 1 ? pack_rows : pack_columns)(out, x);
}

// -- Tiles ---------------------------------------------------------------------------------------

/// Memory that is wanted soon, as steps of three cache lines. Its addresses are plain numbers,
/// since they may lie outside any matrix, which is harmless in a prefetch.
struct Soon {
  uintptr_t address, between, step;

  /// The `index`th of the 16 parts of the panel at `x`, each of which takes 8 steps.
  static Soon part_of(const Floats& x, int64_t index) {
    constexpr uintptr_t line = 64;
    const auto first = reinterpret_cast<uintptr_t>(x.data);
    const uintptr_t far = std::max(x.row_stride, x.column_stride) * sizeof(float);
    if (x.column_stride == 1) return {first + index * 8 * far, line, far};
    return {first + index * 3 * far, far, line};
  }

  void fetch() {
#pragma GCC unroll 3
    for (int i = 0; i < 3; ++i) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(address + i * between), 0, 2);
    }
    address += step;
  }
};

struct Tile {
  Floats out;
  Floats start;    // What the products are added to, unless its data is null.
  const float* a;  // Half of a strip.
  const float* b;  // A panel.
  int64_t terms;
  float scale;
  Soon next_panel, next_out;
};

template <int Vectors>
using Sums = std::array<std::array<Vector, Vectors>, tile_rows>;

template <int Vectors>
TROUPE_AVX512 inline void add_term(Sums<Vectors>& sums, const float* a, const float* b) {
  std::array<Vector, Vectors> across;
#pragma GCC unroll 3
  for (int v = 0; v < Vectors; ++v) across[v] = _mm512_load_ps(b + v * strip);
#pragma GCC unroll 8
  for (int i = 0; i < tile_rows; ++i) {
    const Vector down = _mm512_set1_ps(a[i]);
#pragma GCC unroll 3
    for (int v = 0; v < Vectors; ++v) {
      // Given the intrinsic, GCC moves the sums from register to register, and spills some.
      Vector sum = sums[i][v];
      asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(down), "v"(across[v]));
      sums[i][v] = sum;
    }
  }
}

template <int Vectors>
TROUPE_AVX512 inline void write(const Sums<Vectors>& sums, const Tile& tile) {
  const Floats out = tile.out;
  const Floats start = tile.start;
  const Vector scale = _mm512_set1_ps(tile.scale);
  const __mmask16 last = first_lanes(out.columns - (Vectors - 1) * lanes);
#pragma GCC unroll 8
  for (int i = 0; i < tile_rows; ++i) {
    if (i == out.rows) break;
#pragma GCC unroll 3
    for (int v = 0; v < Vectors; ++v) {
      const __mmask16 mask = v == Vectors - 1 ? last : 0xFFFF;
      const Vector earlier =
          start.data != nullptr ? _mm512_maskz_loadu_ps(mask, start.row(i) + v * lanes) : Vector{};
      _mm512_mask_storeu_ps(out.row(i) + v * lanes, mask,
                            _mm512_fmadd_ps(sums[i][v], scale, earlier));
    }
  }
}

template <int Vectors>
TROUPE_AVX512 inline void multiply_tile(const Tile& tile) {
  Sums<Vectors> sums;
#pragma GCC unroll 24
  for (int i = 0; i < tile_rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vector{};
  Soon next_panel = tile.next_panel;
  Soon next_out = tile.next_out;
  const float* a = tile.a;
  const float* b = tile.b;
  for (int64_t rounds = tile.terms / 16; rounds > 0; --rounds) {
    next_panel.fetch();
    next_out.fetch();
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k, a += lanes, b += lanes) add_term<Vectors>(sums, a, b);
  }
  for (int64_t k = tile.terms % 16; k > 0; --k, a += lanes, b += lanes) {
    add_term<Vectors>(sums, a, b);
  }
  write<Vectors>(sums, tile);
}

/// `tile` comes with all the panel's rows.
template <int Vectors>
TROUPE_AVX512 __attribute__((flatten)) void multiply_panel(Tile tile, const Floats& next_panel,
                                                           const Floats& next_out) {
  const Tile whole = tile;
  const int64_t tiles = pieces(whole.out.rows, tile_rows);
  for (int64_t t = 0; t < tiles; ++t) {
    tile.out = part(whole.out, t * tile_rows, 0, tile_rows, panel_width);
    tile.start = part(whole.start, t * tile_rows, 0, tile_rows, panel_width);
    tile.a = whole.a + t / 2 * strip + t % 2 * tile_rows;
    tile.next_panel = Soon::part_of(next_panel, t % 16);
    tile.next_out = t + 1 < tiles ? Soon::part_of(whole.out, t + 1) : Soon::part_of(next_out, 0);
    multiply_tile<Vectors>(tile);
  }
}

constexpr std::array panel_kernels{multiply_panel<1>, multiply_panel<2>, multiply_panel<3>};

// -- Blocks --------------------------------------------------------------------------------------

class Product {
 public:
  Product(const Floats& out, const Floats& a, const Floats& b, const Floats& start, float scale)
      : out_(out),
        a_(a),
        b_(b),
        start_(start),
        scale_(scale),
        strips_(std::min(pieces(out.rows, lanes),
                         std::max<int64_t>(16, block_strips / pieces(a.columns, depth)))),
        runs_(std::min(pieces(a.columns, depth), block_strips / strips_)),
        scratch_(empty({panel_width * depth + runs_ * strips_ * strip})) {}

  void run() const {
    for (int64_t i = 0; i < out_.rows; i += strips_ * lanes) {
      for (int64_t k = 0; k < a_.columns; k += runs_ * depth) multiply_block(i, k);
    }
  }

 private:
  float* packed_b() const { return scratch_.data<float>(); }
  float* packed_a(int64_t run) const {
    return packed_b() + panel_width * depth + run * strips_ * strip;
  }

  void multiply_block(int64_t i, int64_t first) const {
    const int64_t rows = strips_ * lanes;
    const int64_t end = std::min(first + runs_ * depth, a_.columns);
    for (int64_t k = first; k < end; k += depth) {
      pack(packed_a((k - first) / depth), part(a_, i, k, rows, depth).transposed());
    }
    for (int64_t j = 0; j < out_.columns; j += panel_width) {
      const int64_t next_j = j + panel_width < out_.columns ? j + panel_width : 0;
      const int64_t next_first = next_j > 0 ? first : end % a_.columns;
      for (int64_t k = first; k < end; k += depth) {
        const bool deeper = k + depth < end;
        const int64_t next_k = deeper ? k + depth : next_first;
        const Floats panel = part(b_, k, j, depth, panel_width);
        pack(packed_b(), panel);
        panel_kernels[(panel.columns - 1) / lanes](
            {.out = part(out_, i, j, rows, panel_width),
             .start = part(k > 0 ? out_ : start_, i, j, rows, panel_width),
             .a = packed_a((k - first) / depth),
             .b = packed_b(),
             .terms = panel.rows,
             .scale = scale_},
            part(b_, next_k, deeper ? j : next_j, depth, panel_width),
            part(out_, i, deeper ? j : next_j, rows, panel_width));
      }
    }
  }

  Floats out_, a_, b_, start_;
  float scale_;
  int64_t strips_, runs_;  // A block of `a` is this many strips high, and runs of terms wide.
  Tensor scratch_;
};

}  // namespace

void gemm_avx512(const Floats& out, const Floats& a, const Floats& b, const Floats& start,
                 float scale) {
  // Threads share out the longer side, since each packs the other side's operand for itself.
  const bool across = out.columns >= out.rows;
  const int64_t count = pieces(across ? out.columns : out.rows, panel_width);
  const int64_t cost = std::min(out.rows, out.columns) * a.columns;
  parallel_for(count, cost, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * panel_width;
    const int64_t size = (end - begin) * panel_width;
    const auto share = [&](const Floats& x) {
      return across ? part(x, 0, first, x.rows, size) : part(x, first, 0, size, x.columns);
    };
    Product(share(out), across ? a : share(a), across ? share(b) : b, share(start), scale).run();
  });
}

}  // namespace troupe::cpu

#endif
