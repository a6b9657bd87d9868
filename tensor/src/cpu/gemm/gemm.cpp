// How a product is cut to fit the caches and shared among threads.
//
// A *block* of `a` stays in the second-level cache. It meets one *panel* of `b` after another: a
// run of terms by a tile's columns, which is widened to f32 just before its use. `b` is often a
// weight that is in no cache, so the next panel is fetched while this one is multiplied.

#include "cpu/gemm/gemm.hpp"

#include <optional>

#include "cpu/blocking.hpp"
#include "cpu/gemm/flush_to_zero.hpp"
#include "cpu/gemm/tiles.hpp"
#include "cpu/parallel.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu {
namespace {

using Floats = Matrix<float>;

constexpr int64_t block_elements = 96 << 10;
constexpr int64_t most_block_rows = block_elements / run_terms;

/// The bytes before number `position` of a line, or before its block.
int64_t bytes_before(DType dtype, int64_t position) {
  return (is_quantized(dtype) ? position / quantization_block : position) * size_of(dtype);
}

bool is_plain_f32(const Factor& x) { return x.dtype == DType::f32 && !x.rounded; }

Floats in_place(const Factor& x) {
  // The kernels only read their factors.
  auto* first = reinterpret_cast<float*>(const_cast<std::byte*>(x.data)) + x.skipped;
  const int64_t stride = x.line_bytes / int64_t{sizeof(float)};
  return {first, x.rows, x.columns, x.by_columns ? 1 : stride, x.by_columns ? stride : 1};
}

/// Memory for one thread's packed operands. Small products are too frequent to ask the pool.
float* scratch(int64_t elements) {
  struct alignas(64) CacheLine {
    std::array<float, cache_line_floats> numbers;
  };
  thread_local std::vector<CacheLine> memory;
  memory.resize(std::max<size_t>(memory.size(), pieces(elements, cache_line_floats)));
  return reinterpret_cast<float*>(memory.data());
}

/// One thread's share of a product.
class BlockedProduct {
 public:
  BlockedProduct(const Result& result, const Factor& a, const Factor& b)
      : result_(result),
        pairs_(gains_by_pairs(a, b) ? kernels_->pairs : nullptr),
        a_(a),
        b_(b),
        rows_(even_piece(a.rows, most_block_rows, 2 * tile_height)),
        terms_(even_piece(a.columns, most_block_rows / rows_ * run_terms, run_terms)) {}

  void run() const {
    const int64_t panel_size = room_for(run_terms, kernels_->panel_width);
    const int64_t block_size = room_for(rows_, terms_);
    float* panel = scratch(panel_size + block_size);
    for (int64_t i = 0; i < a_.rows; i += rows_) {
      for (int64_t k = 0; k < a_.columns; k += terms_) {
        const Result result = (k > 0 ? result_.continued() : result_).part(i, 0, rows_, b_.columns);
        multiply_block(result, block_of(a_.part(i, k, rows_, terms_), panel + panel_size),
                       b_.part(k, 0, terms_, b_.columns), panel);
      }
    }
  }

 private:
  /// Pairing an operand costs as much as a few products with it.
  static bool gains_by_pairs(const Factor& a, const Factor& b) {
    return a.is_bf16() && b.is_bf16() && std::min(a.rows, b.columns) >= 16;
  }

  /// The floats for a packed operand. Pairs are made in a second place, in either layout.
  int64_t room_for(int64_t rows, int64_t columns) const {
    return spread_stride(rows) * spread_stride(columns) * (pairs_ != nullptr ? 2 : 1);
  }

  /// `x` with each two rows as one row of pairs, laid out as `x` is, in `memory`.
  Factor paired(Factor x, float* memory, float padding) const {
    x.rounded = false;
    const Factor stored = x.by_columns ? x.transposed() : x;
    Floats lines{memory, stored.rows, stored.columns, spread_stride(stored.columns)};
    Floats pairs = lines;
    if (x.dtype == DType::f32) {
      lines = in_place(stored);
    } else {
      kernels_->widen(lines, stored);
    }
    (x.by_columns ? pairs.columns : pairs.rows) = pieces(x.rows, 2);
    (x.by_columns ? pairs_->pair_columns : pairs_->pair_rows)(pairs, lines, padding);
    return x.by_columns ? Factor(pairs).transposed() : pairs;
  }

  /// Whether lines lie so close together that they fill the caches evenly, as packed ones do.
  static bool is_compact(const Factor& x) {
    return x.line_bytes <= spread_stride(compact_columns) * int64_t{sizeof(float)};
  }

  /// A panel that outgrows the first-level cache is no nearer once it is packed. The second level
  /// holds lines as they lie, unless they are whole pages apart and so compete for a few sets.
  bool is_fast_in_place(const Factor& x) const {
    constexpr int64_t first_level_floats = 8 << 10;
    constexpr int64_t page_bytes = 4 << 10;
    const bool has_large_panels = run_terms * kernels_->panel_width > first_level_floats;
    return is_compact(x) || (has_large_panels && !x.by_columns && x.line_bytes % page_bytes != 0);
  }

  Floats block_of(Factor a, float* memory) const {
    if (pairs_ != nullptr) {
      a = paired(a.transposed(), memory + room_for(rows_, terms_) / 2, 0.F).transposed();
    }
    const bool is_read_often = b_.columns > compact_columns;
    if (is_plain_f32(a) && (is_fast_in_place(a) || !is_read_often)) return in_place(a);
    const Floats packed{memory, a.rows, a.columns, spread_stride(a.columns)};
    kernels_->widen(packed, a);
    return packed;
  }

  Floats panel_of(Factor b, float* memory) const {
    // The product of the two paddings is -0, which changes no sum.
    if (pairs_ != nullptr)
      b = paired(b, memory + room_for(run_terms, kernels_->panel_width) / 2, -0.F);
    const bool is_whole = b.columns % kernels_->vector_width == 0;
    if (is_plain_f32(b) && !b.by_columns && is_whole && is_fast_in_place(b)) return in_place(b);
    const Floats packed{memory, b.rows, b.columns, round_up(b.columns, kernels_->vector_width)};
    // What an earlier product left in the spare lanes could be subnormal, and so slow.
    if (!is_whole) std::fill_n(memory, b.rows * packed.row_stride, 0.F);
    kernels_->widen(packed, b);
    return packed;
  }

  void multiply_block(const Result& result, const Floats& a, const Factor& b, float* panel) const {
    const int64_t width = kernels_->panel_width;
    const auto [multiply, terms_per_float] = pairs_ != nullptr
                                                 ? std::pair(pairs_->multiply_panel, 2)
                                                 : std::pair(kernels_->multiply_panel, 1);
    for (int64_t j = 0; j < b.columns; j += width) {
      for (int64_t k = 0; k < b.rows; k += run_terms) {
        const auto [next_k, next_j] =
            k + run_terms < b.rows ? std::pair(k + run_terms, j) : std::pair(int64_t{0}, j + width);
        Prefetcher next;
        if (next_j < b.columns && !is_compact(b)) {
          next = {b.part(next_k, next_j, run_terms, width), pieces(a.rows, tile_height)};
        }
        multiply((k > 0 ? result.continued() : result).part(0, j, a.rows, width),
                 a.part(0, k / terms_per_float, a.rows, run_terms / terms_per_float),
                 panel_of(b.part(k, j, run_terms, width), panel), next);
      }
    }
  }

  const TileKernels* kernels_ = &tile_kernels();
  Result result_;
  const PairKernels* pairs_;  // Null if the terms stay single.
  Factor a_, b_;
  int64_t rows_, terms_;  // The size of a block.
};

FewRows few_rows_of(const Factor& a) {
  const int64_t padded_rows = a.rows == 1 ? 1 : round_up(a.rows, FewRows::group / 2);
  const FewRows packed{scratch(padded_rows * pieces(a.columns, run_terms) * FewRows::stride),
                       a.rows, padded_rows};
  for (int64_t k = 0; k < a.columns; k += run_terms) {
    const Factor run = a.part(0, k, a.rows, run_terms);
    widen({packed.at(0, k), run.rows, run.columns, FewRows::stride}, run);
    for (int64_t i = a.rows; i < padded_rows; ++i) std::fill_n(packed.at(i, k), run.columns, 0.F);
  }
  return packed;
}

void multiply_share(const Result& result, const Factor& a, const Factor& b) {
  std::optional<FlushToZero> flush;
  if (a.is_bf16() && b.is_bf16()) flush.emplace();
  int64_t done = 0;
  if (a.rows <= (b.by_columns ? FewRows::most : 1) && !b.rounded) {
    done = tile_kernels().multiply_few_rows(result, few_rows_of(a), b);
  }
  if (done == b.columns) return;
  BlockedProduct(result.part(0, done, a.rows, b.columns), a, b.part(0, done, b.rows, b.columns))
      .run();
}

}  // namespace

Factor::Factor(const Matrix<float>& x)
    : data(reinterpret_cast<const std::byte*>(x.data)),
      rows(x.rows),
      columns(x.columns),
      by_columns(x.columns > 1 && x.column_stride != 1) {
  line_bytes = (by_columns ? x.column_stride : x.row_stride) * int64_t{sizeof(float)};
}

Factor Factor::of(const Tensor& x, int64_t index) {
  Factor factor;
  factor.dtype = x.dtype();
  factor.data = x.raw_data() + matrix_offset(x, index) * size_of(x.dtype());
  factor.rows = x.size(-2);
  factor.columns = x.size(-1) * (is_quantized(x.dtype()) ? quantization_block : 1);
  factor.by_columns = x.size(-1) > 1 && x.stride(-1) != 1;
  factor.line_bytes = x.stride(factor.by_columns ? -1 : -2) * size_of(x.dtype());
  return factor;
}

Prefetcher::Prefetcher(const Factor& x, int64_t calls)
    : first_(x.data + bytes_before(x.dtype, x.skipped)),
      line_bytes_(x.line_bytes),
      last_byte_(bytes_before(x.dtype, x.skipped + x.line_length() - 1) + size_of(x.dtype) - 1 -
                 bytes_before(x.dtype, x.skipped)),
      lines_(x.lines()),
      lines_per_call_(pieces(lines_, calls)) {}

void widen(const Matrix<float>& to, const Factor& from) { tile_kernels().widen(to, from); }

void gemm(const Result& result, const Factor& a, const Factor& b) {
  // Each thread packs its own rows of `a` and columns of `b`, so the shares are near to square.
  constexpr int64_t column_grain = 64;
  constexpr int64_t row_grain = 8 * tile_height;
  constexpr int64_t products_per_element = 16;  // As costly as touching one element.
  // A product with a few rows costs as much as reading `b`.
  const int64_t cost =
      std::max(a.rows, products_per_element) * a.columns * b.columns / products_per_element;
  const int64_t threads = useful_threads(cost);
  if (threads == 1) {
    multiply_share(result, a, b);
    return;
  }
  int64_t height = a.rows;
  int64_t width = b.columns;
  for (int64_t across = 1; across <= threads; ++across) {
    const int64_t h = std::min(a.rows, round_up(pieces(a.rows, threads / across), row_grain));
    const int64_t w = std::min(b.columns, round_up(pieces(b.columns, across), column_grain));
    if ((h + products_per_element) * (w + tile_height) <
        (height + products_per_element) * (width + tile_height)) {
      height = h;
      width = w;
    }
  }
  const int64_t across = pieces(b.columns, width);
  const int64_t shares = pieces(a.rows, height) * across;
  parallel_for(shares, pieces(cost, shares), [&](int64_t begin, int64_t end) {
    for (int64_t share = begin; share < end; ++share) {
      const int64_t i = share / across * height;
      const int64_t j = share % across * width;
      multiply_share(result.part(i, j, height, width), a.part(i, 0, height, a.columns),
                     b.part(0, j, b.rows, width));
    }
  });
}

}  // namespace troupe::cpu
