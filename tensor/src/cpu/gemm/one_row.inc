// A product with one row, as in generating text. It uses each number of `b` once, so it packs
// nothing and reads `b` line by line, the order that memory serves fastest. Its terms add as a
// tile's do. tiles.cpp includes this once per instruction set.

#if TROUPE_IS_PLAIN
int64_t multiply_one_row(const Result& /*result*/, const float* /*a*/, const Factor& /*b*/) {
  return 0;
}
#else
/// Adds one run's `sums` to the result, from column `j` on.
template <class D>
HWY_INLINE void add_run(D d, hn::Vec<D> sums, const Result& result, int64_t j, bool is_first) {
  const float* start = is_first ? result.start.data : result.out.data;
  const auto earlier = start != nullptr ? hn::LoadU(d, start + j) : hn::Zero(d);
  hn::StoreU(hn::MulAdd(sums, hn::Set(d, result.scale), earlier), d, result.out.data + j);
}

template <class Read>
HWY_NOINLINE int64_t row_times_rows(Result result, const float* a, Factor b) {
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
            sum = fused(hn::Set(tag, a[n]), Read::vector(tag, line, b.skipped + first + at.first),
                        sum);
          }
          at.store(sums.data(), sum);
        }
      }
      for (int64_t j = 0; j < count; j += width) {
        add_run(tag, hn::LoadU(tag, &sums[j]), result, first + j, run == 0);
      }
    }
  }
  return whole;
}

template <class Read>
HWY_NOINLINE int64_t row_times_columns(Result result, const float* a, Factor b) {
  if (b.rows % side != 0) return 0;
  const int64_t whole = b.columns / side * side;
  for (int64_t j = 0; j < whole; j += side) {
    const std::byte* lines = b.data + j * b.line_bytes;
    // The next lines are fetched at the pace at which these are read.
    const std::byte* ahead = j + 2 * side <= whole ? lines + side * b.line_bytes : lines;
    const int64_t pace = std::min<int64_t>(side * side * b.line_bytes / b.rows, 512);
    for (int64_t run = 0; run < b.rows; run += run_terms) {
      auto sums = hn::Zero(side_tag);
      for (int64_t k = run; k < std::min(run + run_terms, b.rows); k += side, ahead += pace) {
        const SquareOfVectors rows = read_transposed<Read>(lines, b.line_bytes, b.skipped + k);
        for (int64_t at = 0; at < pace; at += 64) __builtin_prefetch(ahead + at, 0, 2);
#pragma GCC unroll 8
        for (int64_t n = 0; n < side; ++n) {
          sums = hn::MulAdd(hn::Set(side_tag, a[k + n]), rows[n], sums);
        }
      }
      add_run(side_tag, sums, result, j, run == 0);
    }
  }
  return whole;
}

int64_t multiply_one_row(const Result& result, const float* a, const Factor& b) {
  return with_reader(b.dtype, [&]<class Read>(Read) HWY_ATTR {
    return (b.by_columns ? row_times_columns<Read> : row_times_rows<Read>)(result, a, b);
  });
}
#endif
