// The matrix product `out = a b` that packs both operands. A *tile* of 8 by 48 results stays in
// registers. Its *panel*, 48 columns of `b`, stays in the L1 cache, and a *block* of `a` in the L2
// cache. `b` is packed one *chunk* of four panels at a time.
//
// `b` may be a weight that is in no cache, and `out` may be a weight's gradient. So that the
// processor waits for neither, each tile does two more things between its multiplications: it
// prefetches the next tile's results, and packs part of the next chunk of `b`.

#ifdef __x86_64__

#include <optional>
#include <utility>

#include "cpu/gemm/avx512_tiles.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu::avx512 {
namespace {

constexpr int64_t depth = 128;  // Terms that a tile adds up before it is written.
constexpr int64_t tile_rows = 8;
constexpr int64_t panel_width = 3 * lanes;
constexpr int64_t chunk_panels = 4;
constexpr int64_t chunk_width = chunk_panels * panel_width;
// Panels start in different cache sets.
constexpr int64_t panel_stride = depth * panel_width + lanes;

/// Two rows of the next chunk, which one tile packs between its multiplications.
struct TwoRows {
  const float* from = nullptr;
  int64_t stride = 0;
  float* to = nullptr;

  /// One round's piece: one row of one panel.
  TROUPE_AVX512 void copy(uint64_t round) const {
    constexpr int64_t rows_ahead = 4;
    const auto k = static_cast<int64_t>(round / chunk_panels);
    const auto panel = static_cast<int64_t>(round % chunk_panels);
    const float* piece = from + k * stride + panel * panel_width;
    Soon(piece, rows_ahead * stride, lanes, 0).fetch();
#pragma GCC unroll 3
    for (int64_t j = 0; j < panel_width; j += lanes) {
      _mm512_store_ps(to + panel * panel_stride + k * panel_width + j, _mm512_loadu_ps(piece + j));
    }
  }
};
static_assert(2 * chunk_panels * round_terms == depth);

/// Shares out the packing of a chunk among tiles. `finish` packs the rows that they leave.
class Packer {
 public:
  Packer(const Floats& chunk, float* to) : chunk_(chunk), to_{to, panel_stride} {}

  /// The next two rows to pack. `from` is null if tiles can do no more of this chunk.
  TwoRows take() {
    if (chunk_.column_stride != 1 || chunk_.columns < chunk_width || done_ + 2 > chunk_.rows) {
      return {};
    }
    const int64_t k = std::exchange(done_, done_ + 2);
    return {chunk_.row(k), chunk_.row_stride, to_.at(k, 0)};
  }

  void finish() const { to_.pack(chunk_, done_); }

 private:
  Floats chunk_;
  Panels<panel_width> to_;
  int64_t done_ = 0;  // Rows handed out so far.
};

struct Tile {
  const float* a;  // Half of a panel of the packed transpose of `a`.
  const float* b;  // A panel.
  int64_t terms;
  const Result* result;  // The panel's columns.
  int64_t first_row;
  Soon next_out;
  TwoRows next_b;
};

// Not inlined, because inside the loop over tiles it would run out of registers.
template <int Vectors, bool Packs>
[[gnu::flatten, gnu::noinline]] TROUPE_AVX512 void multiply_tile(const Tile& tile) {
  Sums<tile_rows, Vectors> sums;
  clear<tile_rows, Vectors>(sums);
  const float* a = tile.a;
  const float* b = tile.b;
  Soon next_out = tile.next_out;
  const TwoRows next_b = tile.next_b;
  const auto number = [&](int row) { return a[row]; };
  const int64_t terms = Packs ? depth : tile.terms;
  for (int64_t round = 0; round < terms / round_terms; ++round) {
    next_out.fetch();
#pragma GCC unroll 16
    for (int k = 0; k < round_terms; ++k, a += lanes, b += panel_width) {
      add_term<tile_rows, Vectors>(sums, number, b);
      __builtin_prefetch(a + 8 * lanes);
      if (Packs && k == round_terms / 2) next_b.copy(round);
    }
  }
  for (int64_t k = terms % round_terms; k > 0; --k, a += lanes, b += panel_width) {
    add_term<tile_rows, Vectors>(sums, number, b);
  }
  write<Vectors>(sums, *tile.result, tile.first_row);
}

/// Packed operands, for all the rows of a block and one panel of columns.
struct Panel {
  Panels<lanes> a;  // Transposed.
  const float* b;
  int64_t terms;
  Result result;
  Floats next_out;
};

template <int Vectors>
void multiply_panel(const Panel& panel, Packer& packer) {
  const Floats& out = panel.result.out;
  for (int64_t i = 0; i < out.rows; i += tile_rows) {
    const Tile tile{.a = panel.a.at(0, i),
                    .b = panel.b,
                    .terms = panel.terms,
                    .result = &panel.result,
                    .first_row = i,
                    .next_out = i + tile_rows < out.rows ? Soon::rows_of(out, i + tile_rows)
                                                         : Soon::rows_of(panel.next_out, 0),
                    .next_b = panel.terms == depth ? packer.take() : TwoRows{}};
    (tile.next_b.from != nullptr ? multiply_tile<Vectors, true>
                                 : multiply_tile<Vectors, false>)(tile);
  }
}

constexpr std::array panel_kernels{multiply_panel<1>, multiply_panel<2>, multiply_panel<3>};

class PackedProduct {
 public:
  PackedProduct(const Result& result, const Floats& a, const Floats& b)
      : result_(result),
        a_(a),
        b_(b),
        rows_(lanes * std::min(pieces(a.rows, lanes),
                               std::max<int64_t>(16, block_elements / (lanes * depth) /
                                                         pieces(a.columns, depth)))),
        terms_(depth * std::min(pieces(a.columns, depth), block_elements / (rows_ * depth))),
        scratch_(empty({rows_ * terms_ + 2 * chunk_size})) {}

  void run() const {
    float* packed = scratch_.data<float>() + rows_ * terms_;
    float* spare = packed + chunk_size;
    Packer(chunk_at({}), packed).finish();
    for (std::optional<Place> place = Place{}; place; std::swap(packed, spare)) {
      const std::optional<Place> next = after(*place);
      Packer packer(next ? chunk_at(*next) : Floats{}, spare);
      multiply_chunk(*place, next.value_or(*place), packed, packer);
      packer.finish();
      place = next;
    }
  }

 private:
  static constexpr int64_t chunk_size = chunk_panels * panel_stride;

  /// The first row, column and term of one chunk's work.
  struct Place {
    int64_t i = 0, j = 0, k = 0;
  };

  /// The place that follows `place`. A block of `a` is multiplied by all its chunks of `b` before
  /// the next block is packed.
  std::optional<Place> after(const Place& place) const {
    const auto [i, j, k] = place;
    const int64_t first = k / terms_ * terms_;
    const int64_t end = std::min(first + terms_, a_.columns);
    if (k + depth < end) return Place{i, j, k + depth};
    if (j + chunk_width < b_.columns) return Place{i, j + chunk_width, first};
    if (end < a_.columns) return Place{i, 0, end};
    if (i + rows_ < a_.rows) return Place{i + rows_, 0, 0};
    return std::nullopt;
  }

  Floats chunk_at(const Place& place) const {
    return b_.part(place.k, place.j, depth, chunk_width);
  }

  void multiply_chunk(const Place& place, const Place& next, const float* b, Packer& packer) const {
    const auto [i, first, k] = place;
    const Panels<lanes> a{scratch_.data<float>() + k % terms_ * rows_, depth * lanes};
    if (first == 0) a.pack(a_.part(i, k, rows_, depth).transposed());
    const Result result = k > 0 ? result_.continued() : result_;
    const int64_t end = std::min(first + chunk_width, b_.columns);
    for (int64_t j = first; j < end; j += panel_width, b += panel_stride) {
      const Place then = j + panel_width < end ? Place{i, j + panel_width, k} : next;
      const Panel panel{.a = a,
                        .b = b,
                        .terms = std::min(depth, a_.columns - k),
                        .result = result.part(i, j, rows_, panel_width),
                        .next_out = result.out.part(then.i, then.j, rows_, panel_width)};
      panel_kernels[(panel.result.out.columns - 1) / lanes](panel, packer);
    }
  }

  Result result_;
  Floats a_, b_;
  int64_t rows_, terms_;  // The size of a block of `a`.
  Tensor scratch_;        // A block and two chunks.
};

}  // namespace

void multiply_packed(const Result& result, const Floats& a, const Floats& b) {
  PackedProduct(result, a, b).run();
}

}  // namespace troupe::cpu::avx512

#endif
