#pragma once

// What the two AVX-512 matrix products share. Each keeps a tile of sums in registers, and adds to
// it one term at a time: a few numbers of one operand, times a few vectors of the other.

#include <algorithm>
#include <array>

#include <immintrin.h>

#include "cpu/gemm/gemm.hpp"

// GCC 12 warns about the intrinsics' own undefined operands (its bug 105593).
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define TROUPE_AVX512 __attribute__((target("avx512f,avx512dq")))

namespace troupe::cpu::avx512 {

using Floats = Matrix<float>;
using Vector = float __attribute__((vector_size(64)));

template <int Rows, int Vectors>
using Sums = std::array<std::array<Vector, Vectors>, Rows>;

constexpr int64_t lanes = 16;
/// A *round* is the terms that a tile adds without a branch. Between rounds, the tile prefetches
/// what is needed next.
constexpr int64_t round_terms = 16;
/// This many packed elements of `a` fit in the L2 cache, beside everything else.
constexpr int64_t block_elements = 96 << 10;

inline int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

inline __mmask16 first_lanes(int64_t count) { return (1U << std::min(count, lanes)) - 1; }

/// A prefetch cursor: each `fetch` asks for three cache lines, and moves on by one step. Its
/// addresses are plain integers, since they may lie outside any matrix, which is harmless in a
/// prefetch.
class Soon {
 public:
  /// In elements: `first` is the starting offset, `between` the distance between a step's three
  /// lines, and `step` the distance between steps.
  Soon(const float* data, int64_t first, int64_t between, int64_t step)
      : address_(reinterpret_cast<uintptr_t>(data) + first * sizeof(float)),
        between_(between * sizeof(float)),
        step_(step * sizeof(float)) {}

  /// The first 48 columns of one row after another, from (i, j).
  static Soon rows_of(const Floats& x, int64_t i, int64_t j = 0) {
    return {x.data, i * x.row_stride + j, lanes, x.row_stride};
  }

  void fetch() {
#pragma GCC unroll 3
    for (int i = 0; i < 3; ++i) {
      // Not `__builtin_prefetch`: GCC drops calls to a function that does nothing else.
#ifdef __clang__  // Clang has no asm operand for an address.
      asm volatile("prefetcht1 (%0)" : : "r"(address_ + i * between_));
#else
      asm volatile("prefetcht1 %a0" : : "p"(address_ + i * between_));
#endif
    }
    address_ += step_;
  }

 private:
  uintptr_t address_, between_, step_;
};

// -- Packing -------------------------------------------------------------------------------------

/// From 16 runs of 8 elements, `stride` apart, to 8 vectors.
TROUPE_AVX512 inline std::array<Vector, 8> transpose(const float* x, int64_t stride) {
  std::array<Vector, 8> v;
  std::array<Vector, 8> w;
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    const float* run = x + (i + (i & 4)) * stride;
    v[i] = _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_loadu_ps(run)),
                              _mm256_loadu_ps(run + 4 * stride), 1);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    w[i] = _mm512_unpacklo_ps(v[i], v[i + 1]);
    w[i + 1] = _mm512_unpackhi_ps(v[i], v[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    const int from = (i & 4) + i % 4 / 2;
    v[i] = _mm512_shuffle_ps(w[from], w[from + 2], 0x44);
    v[i + 1] = _mm512_shuffle_ps(w[from], w[from + 2], 0xEE);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    w[i] = _mm512_shuffle_f32x4(v[i], v[i + 4], 0x88);
    w[i + 4] = _mm512_shuffle_f32x4(v[i], v[i + 4], 0xDD);
  }
  return w;
}

/// A matrix, stored as panels of `Width` columns. Each panel's rows follow one another.
template <int64_t Width>
struct Panels {
  float* data;
  int64_t stride;  // From one panel to the next.

  float* at(int64_t k, int64_t j) const {
    return data + j / Width * stride + k * Width + j % Width;
  }

  /// Copies `x` here, from row `first` on. Its last vectors are filled up with zeros.
  void pack(const Floats& x, int64_t first = 0) const {
    x.column_stride == 1 ? pack_rows(*this, x, first) : pack_columns(*this, x, first);
  }

 private:
  // These take their arguments by value, so that the stores cannot alias them.

  TROUPE_AVX512 static void pack_rows(Panels out, Floats x, int64_t first) {
    const int64_t whole = x.columns / Width * Width;
    for (int64_t k = first; k < x.rows; ++k) {
      float* to = out.at(k, 0);
      for (const float* from = x.row(k); from < x.row(k) + whole; from += Width, to += out.stride) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < Width; j += lanes)
          _mm512_store_ps(to + j, _mm512_loadu_ps(from + j));
      }
      for (int64_t j = whole; j < x.columns; j += lanes, to += lanes) {
        _mm512_store_ps(to, _mm512_maskz_loadu_ps(first_lanes(x.columns - j), x.row(k) + j));
      }
    }
  }

  [[gnu::flatten]] TROUPE_AVX512 static void pack_columns(Panels out, Floats x, int64_t first) {
    for (int64_t j = 0; j < x.columns; j += lanes) {
      const int64_t width = std::min(lanes, x.columns - j);
      float* to = out.at(first, j);
      int64_t k = first;
      for (; width == lanes && k + 8 <= x.rows; k += 8, to += 8 * Width) {
        const std::array<Vector, 8> rows = transpose(&x(k, j), x.column_stride);
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) _mm512_store_ps(to + i * Width, rows[i]);
      }
      for (; k < x.rows; ++k, to += Width) {
        _mm512_store_ps(to, _mm512_setzero_ps());
        for (int64_t i = 0; i < width; ++i) to[i] = x(k, j + i);
      }
    }
  }
};

// -- Tiles ---------------------------------------------------------------------------------------

template <int Rows, int Vectors>
TROUPE_AVX512 inline void clear(Sums<Rows, Vectors>& sums) {
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vector{};
}

/// Row i of `sums` gains `number(i)` times the packed `vectors`.
template <int Rows, int Vectors>
TROUPE_AVX512 inline void add_term(Sums<Rows, Vectors>& sums, const auto& number,
                                   const float* vectors) {
  std::array<Vector, Vectors> across;
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) across[v] = _mm512_load_ps(vectors + v * lanes);
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    const Vector down = _mm512_set1_ps(number(i));
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      // Given the intrinsic, GCC moves the sums from register to register, and spills some.
      Vector sum = sums[i][v];
      asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(down), "v"(across[v]));
      sums[i][v] = sum;
    }
  }
}

/// Writes `sums` to the 8 rows of `result` from row `first`, or to as many of them as exist. `sums`
/// covers all the result's columns.
template <int Vectors>
TROUPE_AVX512 inline void write(const Sums<8, Vectors>& sums, const Result& result, int64_t first) {
  const auto [out, start, factor] = result;
  const Vector scale = _mm512_set1_ps(factor);
  const __mmask16 last = first_lanes(out.columns - (Vectors - 1) * lanes);
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    if (first + i == out.rows) break;
#pragma GCC unroll 3
    for (int v = 0; v < Vectors; ++v) {
      const __mmask16 mask = v == Vectors - 1 ? last : 0xFFFF;
      const Vector earlier = start.data != nullptr
                                 ? _mm512_maskz_loadu_ps(mask, start.row(first + i) + v * lanes)
                                 : Vector{};
      _mm512_mask_storeu_ps(out.row(first + i) + v * lanes, mask,
                            _mm512_fmadd_ps(sums[i][v], scale, earlier));
    }
  }
}

}  // namespace troupe::cpu::avx512
