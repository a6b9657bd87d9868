// Products with a few rows, as in generating text. They use each number of `b` too seldom to pack
// it, so they widen it in registers, and read it in the order that memory serves fastest. Their
// terms add as a tile's do. tiles.cpp includes this once per instruction set.

#if TROUPE_IS_PLAIN
int64_t multiply_few_rows(const Result& /*result*/, const FewRows& /*a*/, const Factor& /*b*/) {
  return 0;
}
#else
/// Adds one run's `sums` to row `i` of the result, from column `j` on.
HWY_INLINE void add_run(Lanes sums, const Result& result, int64_t i, int64_t j, bool is_first) {
  const Matrix<float>& start = is_first ? result.start : result.out;
  const Whole at{j};
  const Lanes earlier = start.data != nullptr ? at.load(start.row(i)) : Lanes();
  at.store(result.out.row(i), fused(sums, result.scale, earlier));
}

template <class Read>
HWY_NOINLINE int64_t row_times_rows(Result result, FewRows a, Factor b) {
  constexpr int64_t together = 4;
  if (b.rows % together != 0) return 0;
  const int64_t whole = b.columns / width * width;
  std::array<float, 4096> sums;
  for (int64_t first = 0; first < whole; first += std::ssize(sums)) {
    const int64_t count = std::min(std::ssize(sums), whole - first);
    for (int64_t run = 0; run < b.rows; run += run_terms) {
      std::fill_n(sums.begin(), count, 0.F);
      for (int64_t k = run; k < std::min(run + run_terms, b.rows); k += together) {
        for (Whole at{0}; at.first < count; at.first += width) {
          Lanes sum = at.load(sums.data());
#pragma GCC unroll 4
          for (int64_t n = k; n < k + together; ++n) {
            const std::byte* line = b.data + n * b.line_bytes;
            sum = fused(hn::Set(tag, *a.at(0, n)),
                        Read::vector(tag, line, b.skipped + first + at.first), sum);
          }
          at.store(sums.data(), sum);
        }
      }
      for (int64_t j = 0; j < count; j += width) {
        add_run(hn::LoadU(tag, &sums[j]), result, 0, first + j, run == 0);
      }
    }
  }
  return whole;
}

/// The columns of `b` that are finished together, so that they stay in the first-level cache.
constexpr int64_t strip_columns = 32;

/// Fetches the next strip at the pace at which the present one is read.
struct StripPrefetcher {
  const std::byte* next;
  int64_t pace;  ///< The bytes for each step of each vector of columns.

  HWY_INLINE void fetch(int64_t vectors) {
    for (int64_t at = 0; at < vectors * pace; at += 64) __builtin_prefetch(next + at, 0, 2);
    next += vectors * pace;
  }
};

/// The sums of one run, for `Rows` rows and `Vectors` vectors of columns. Each sum waits for its
/// own last term, so it takes several to keep the processor busy.
template <class Read, int Rows, int Vectors>
HWY_INLINE Sums<Rows, Vectors> add_across(const float* a, const Factor& b, StripPrefetcher& ahead) {
  constexpr int step = Across<Read>::step;
  constexpr int per_word = Across<Read>::per_word;
  Sums<Rows, Vectors> sums{};
  for (int64_t k = 0; k < b.rows; k += step) {
    ahead.fetch(Vectors);
    std::array<Across<Read>, Vectors> across;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      across[v].load(b.data + v * width * b.line_bytes, b.line_bytes, b.skipped + k);
    }
#pragma GCC unroll 4
    for (int word = 0; word < step / per_word; ++word, a += per_word) {
#pragma GCC unroll 16
      for (int part = 0; part < per_word * Vectors; ++part) {
        const int n = part / Vectors;
        const int v = part % Vectors;
        const Lanes numbers = across[v].number(word, n);
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) {
          sums[i][v] = fused(hn::Set(tag, a[i * FewRows::stride + n]), numbers, sums[i][v]);
        }
      }
    }
  }
  return sums;
}

/// Up to `Rows` rows from `first_row` on, times one strip.
template <class Read, int Rows>
HWY_NOINLINE StripPrefetcher rows_times_strip(Result result, FewRows a, int64_t first_row, Factor b,
                                              StripPrefetcher ahead) {
  constexpr int vectors = std::min<int>({8 / Rows, 4, strip_columns / width});
  for (int64_t j = 0; j < strip_columns; j += vectors * width) {
    for (int64_t run = 0; run < b.rows; run += run_terms) {
      const Sums<Rows, vectors> sums = add_across<Read, Rows, vectors>(
          a.at(first_row, run), b.part(run, j, run_terms, strip_columns), ahead);
      std::array<float, Rows * vectors * width> kept;
#pragma GCC unroll 8
      for (int n = 0; n < Rows * vectors; ++n) {
        Whole{n * width}.store(kept.data(), sums[n / vectors][n % vectors]);
      }
      for (int n = 0; n < std::min<int64_t>(Rows, a.rows - first_row) * vectors; ++n) {
        add_run(Whole{n * width}.load(kept.data()), result, first_row + n / vectors,
                j + n % vectors * width, run == 0);
      }
    }
  }
  return ahead;
}

template <class Read>
int64_t rows_times_columns(const Result& result, const FewRows& a, const Factor& b) {
  constexpr int64_t step = Across<Read>::step;
  if (b.rows % step != 0) return 0;
  const int64_t whole = b.columns / strip_columns * strip_columns;
  const int64_t pace = std::min<int64_t>(width * step * b.line_bytes / b.rows, 1024) /
                       pieces(a.rows, FewRows::group);
  for (int64_t j = 0; j < whole; j += strip_columns) {
    const Factor strip = b.part(0, j, b.rows, strip_columns);
    StripPrefetcher ahead{strip.data + strip_columns * b.line_bytes,
                          j + strip_columns < whole ? pace : 0};
    for (int64_t i = 0; i < a.rows; i += FewRows::group) {
      const int64_t left = a.rows - i;
      const auto multiply = left == 1   ? rows_times_strip<Read, 1>
                            : left <= 4 ? rows_times_strip<Read, 4>
                                        : rows_times_strip<Read, 8>;
      ahead = multiply(result.part(0, j, a.rows, strip_columns), a, i, strip, ahead);
    }
  }
  return whole;
}

int64_t multiply_few_rows(const Result& result, const FewRows& a, const Factor& b) {
  return with_reader(b.dtype, [&]<class Read>(Read) HWY_ATTR {
    return b.by_columns ? rows_times_columns<Read>(result, a, b)
                        : row_times_rows<Read>(result, a, b);
  });
}
#endif
