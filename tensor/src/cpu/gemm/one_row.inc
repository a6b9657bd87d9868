// A product with one row, as in generating text. It uses each number of `b` once, so it packs
// nothing and reads `b` line by line, the order that memory serves fastest. Its terms add as a
// tile's do. tiles.cpp includes this once per instruction set.

#if TROUPE_IS_PLAIN
int64_t multiply_one_row(const Result& /*result*/, const float* /*a*/, const Factor& /*b*/) {
  return 0;
}
#else
/// Adds one run's `sums` to the result, from column `j` on.
HWY_INLINE void add_run(Lanes sums, const Result& result, int64_t j, bool is_first) {
  const float* start = is_first ? result.start.data : result.out.data;
  const Whole at{j};
  at.store(result.out.data, fused(sums, result.scale, start != nullptr ? at.load(start) : Lanes()));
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
        add_run(hn::LoadU(tag, &sums[j]), result, first + j, run == 0);
      }
    }
  }
  return whole;
}

template <class Read>
HWY_NOINLINE int64_t row_times_columns(Result result, const float* a, Factor b) {
  // Each sum waits for its own last term, so several vectors of sums take turns.
  constexpr int64_t chains = 32 / std::min<int64_t>(width, 16);
  constexpr int64_t together = chains * width;
  constexpr int64_t step = across_step<Read>;
  if (b.rows % step != 0) return 0;
  const int64_t whole = b.columns / together * together;
  // The next lines are fetched at the pace at which these are read.
  const int64_t pace = std::min<int64_t>(width * step * b.line_bytes / b.rows, 1024);
  for (int64_t j = 0; j < whole; j += together) {
    const std::byte* lines = b.data + j * b.line_bytes;
    const std::byte* ahead = j + 2 * together <= whole ? lines + together * b.line_bytes : lines;
    for (int64_t run = 0; run < b.rows; run += run_terms) {
      std::array<Lanes, chains> sums{};
      for (int64_t k = run; k < std::min(run + run_terms, b.rows); k += step) {
        for (int64_t c = 0; c < chains; ++c, ahead += pace) {
          for (int64_t at = 0; at < pace; at += 64) __builtin_prefetch(ahead + at, 0, 2);
          Lanes sum = sums[c];
          read_across(Read(), lines + c * width * b.line_bytes, b.line_bytes, b.skipped + k,
                      [&](int n, Lanes x) HWY_ATTR { sum = fused(hn::Set(tag, a[k + n]), x, sum); });
          sums[c] = sum;
        }
      }
      for (int64_t c = 0; c < chains; ++c) add_run(sums[c], result, j + c * width, run == 0);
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
