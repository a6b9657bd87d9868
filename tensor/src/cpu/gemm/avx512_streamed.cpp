// The matrix product `out = a b` for a `b` with long contiguous columns, which is never packed. The
// kernel reads six columns of `b` from start to end, the pattern that memory serves fastest, and
// multiplies each number by 64 rows of a packed `a`. The results come out transposed, and are
// transposed back as they are written. That is cheaper than transposing `b`, which has more
// elements.

#ifdef __x86_64__

#include "cpu/gemm/avx512_tiles.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu::avx512 {
namespace {

constexpr int64_t most_terms = 768;  // The most terms that a tile adds up before it is written.
constexpr int tile_columns = 6;
constexpr int64_t tile_height = 4 * lanes;
constexpr int64_t group_width = 3 * lanes;  // Columns that are written together.

/// Some columns of `b`, and as many rows of `sums`, `stride` apart, for the results.
struct Tile {
  const float* a;  // [terms, tile_height]
  Floats b;
  float* sums;
  int64_t stride;
  Soon next_b, out;
};

template <int Vectors>
[[gnu::flatten]] TROUPE_AVX512 void multiply_tile(const Tile& tile) {
  auto [a, b, transposed, stride, next_b, out] = tile;
  std::array<const float*, tile_columns> columns;
#pragma GCC unroll 6
  for (int j = 0; j < tile_columns; ++j) columns[j] = &b(0, std::min<int64_t>(j, b.columns - 1));

  Sums<tile_columns, Vectors> sums;
  clear<tile_columns, Vectors>(sums);
  int64_t k = 0;
  const auto number = [&](int j) { return columns[j][k]; };
  for (int64_t round = 0; round < b.rows / round_terms; ++round) {
    next_b.fetch();
    if (round < 8) out.fetch();
#pragma GCC unroll 16
    for (int term = 0; term < round_terms; ++term, ++k, a += tile_height) {
      add_term<tile_columns, Vectors>(sums, number, a);
    }
  }
  for (; k < b.rows; ++k, a += tile_height) add_term<tile_columns, Vectors>(sums, number, a);

#pragma GCC unroll 24
  for (int i = 0; i < tile_columns * Vectors; ++i) {
    _mm512_store_ps(transposed + i / Vectors * stride + i % Vectors * lanes,
                    sums[i / Vectors][i % Vectors]);
  }
}

constexpr std::array tile_kernels{multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                                  multiply_tile<4>};

/// `sums` has a row, `stride` apart, for each of the result's at most 16 columns.
[[gnu::flatten]] TROUPE_AVX512 void write_transposed(const float* sums, int64_t stride,
                                                     const Result result) {
  for (int64_t i = 0; i < result.out.rows; i += 8) {
    const std::array<Vector, 8> rows = transpose(sums + i, stride);
    Sums<8, 1> tile;
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) tile[row][0] = rows[row];
    write<1>(tile, result, i);
  }
}

/// Computes one group of a block's columns, from column `first`. `sums` is scratch memory of
/// `group_width` rows, `stride` apart.
void multiply_group(const Result& block, const Panels<tile_height>& a, const Floats& b,
                    int64_t first, float* sums, int64_t stride) {
  const int64_t rows = block.out.rows;
  const int64_t end = std::min(first + group_width, b.columns);
  int64_t tiles = 0;
  for (int64_t j = first; j < end; j += tile_columns) {
    for (int64_t i = 0; i < rows; i += tile_height, ++tiles) {
      // Tiles take turns to fetch the halves of the next six columns, and 8 rows each of `out`.
      const int64_t next = j + tile_columns + i / tile_height % 2 * tile_columns / 2;
      tile_kernels[(std::min(tile_height, rows - i) - 1) / lanes](
          {.a = a.at(0, i),
           .b = b.part(0, j, b.rows, tile_columns),
           .sums = sums + (j - first) * stride + i,
           .stride = stride,
           .next_b = {b.data, next * b.column_stride, b.column_stride, round_terms},
           .out = Soon::rows_of(block.out, 8 * tiles, first)});
    }
  }
  for (int64_t j = first; j < end; j += lanes) {
    write_transposed(sums + (j - first) * stride, stride, block.part(0, j, rows, lanes));
  }
}

}  // namespace

void multiply_streamed(const Result& result, const Floats& a, const Floats& b) {
  const int64_t terms = pieces(a.columns, pieces(a.columns, most_terms));
  const int64_t rows =
      tile_height * std::min(pieces(a.rows, tile_height), block_elements / (terms * tile_height));
  const int64_t stride = rows + lanes;
  const Tensor scratch = empty({rows * terms + group_width * stride});
  const Panels<tile_height> packed{scratch.data<float>(), terms * tile_height};

  for (int64_t i = 0; i < a.rows; i += rows) {
    for (int64_t k = 0; k < a.columns; k += terms) {
      packed.pack(a.part(i, k, rows, terms).transposed());
      const Result block = (k > 0 ? result.continued() : result).part(i, 0, rows, b.columns);
      for (int64_t j = 0; j < b.columns; j += group_width) {
        multiply_group(block, packed, b.part(k, 0, terms, b.columns), j, packed.data + rows * terms,
                       stride);
      }
    }
  }
}

}  // namespace troupe::cpu::avx512

#endif
