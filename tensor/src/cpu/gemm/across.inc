// Reads a factor across its lines, so that each lane of a vector follows one line. A weight is
// stored with a line for each result, so this is how a product meets it.
//
// The lines are transposed while they are still packed, as 32-bit words, and each word is taken
// apart afterwards. So one shuffle serves two numbers of 16 bits, four of 8, or eight of 4. tiles.cpp
// includes this once per vector instruction set.

constexpr hn::RebindToSigned<decltype(tag)> int_tag;
using Ints = hn::Vec<decltype(int_tag)>;
/// Vector n holds word n of 16 bytes of each line.
using WordsAcross = std::array<Ints, 4>;

/// 16 bytes from every fourth line.
template <class D>
HWY_INLINE hn::Vec<D> load_every_fourth(D d, const std::byte* first, int64_t line_bytes) {
  constexpr auto lanes = static_cast<int64_t>(hn::MaxLanes(D()));
  if constexpr (lanes == 4) {
    return hn::BitCast(d, hn::LoadU(hn::Repartition<uint8_t, D>(), elements<uint8_t>(first)));
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_every_fourth(half, first + lanes / 2 * line_bytes, line_bytes),
                       load_every_fourth(half, first, line_bytes));
  }
}

HWY_INLINE WordsAcross words_across(const std::byte* first, int64_t line_bytes) {
  const Ints a = load_every_fourth(int_tag, first, line_bytes);
  const Ints b = load_every_fourth(int_tag, first + line_bytes, line_bytes);
  const Ints c = load_every_fourth(int_tag, first + 2 * line_bytes, line_bytes);
  const Ints d = load_every_fourth(int_tag, first + 3 * line_bytes, line_bytes);
  // Two perfect shuffles transpose each block of 4 by 4.
  const Ints ac_low = hn::InterleaveLower(int_tag, a, c);
  const Ints ac_high = hn::InterleaveUpper(int_tag, a, c);
  const Ints bd_low = hn::InterleaveLower(int_tag, b, d);
  const Ints bd_high = hn::InterleaveUpper(int_tag, b, d);
  return {hn::InterleaveLower(int_tag, ac_low, bd_low),
          hn::InterleaveUpper(int_tag, ac_low, bd_low),
          hn::InterleaveLower(int_tag, ac_high, bd_high),
          hn::InterleaveUpper(int_tag, ac_high, bd_high)};
}

HWY_INLINE Lanes widen_low_halves(Ints words) {
  const hn::Rebind<uint16_t, decltype(tag)> halves;
  return widen_halves(tag, hn::DemoteTo(halves, hn::And(words, hn::Set(int_tag, 0xFFFF))));
}

/// The scales of one block in each line, divided by 2^24 for `each_level`.
HWY_INLINE Lanes scales_across(const std::byte* blocks, int64_t line_bytes) {
  static_assert(offsetof(Q8Block, scale) == 0 && offsetof(Q4Block, scale) == 0);
  return widen_low_halves(words_across(blocks, line_bytes)[0]) * 0x1p-24;
}

/// Passes on the 16 signed bytes of `levels`, times `scales`, as numbers `first` and on. A byte at
/// the top of an empty word is 2^24 times too large, which the scales make up for, exactly.
HWY_INLINE void each_level(const WordsAcross& levels, Lanes scales, int first, const auto& use) {
  const Ints top = hn::Set(int_tag, static_cast<int32_t>(0xFF00'0000));
#pragma GCC unroll 4
  for (int n = 0; n < 4; ++n) {
    const Ints word = levels[n];
    use(first + 4 * n, scales * hn::ConvertTo(tag, hn::ShiftLeft<24>(word)));
    use(first + 4 * n + 1, scales * hn::ConvertTo(tag, hn::And(hn::ShiftLeft<16>(word), top)));
    use(first + 4 * n + 2, scales * hn::ConvertTo(tag, hn::And(hn::ShiftLeft<8>(word), top)));
    use(first + 4 * n + 3, scales * hn::ConvertTo(tag, hn::And(word, top)));
  }
}

/// How many numbers of each line `read_across` takes at a time.
template <class Read>
constexpr int64_t across_step = 8;
template <>
constexpr int64_t across_step<ReadQ8> = quantization_block;
template <>
constexpr int64_t across_step<ReadQ4> = quantization_block;

// Each calls `use(n, numbers)` for n from 0 to the step, with number j + n of each line.

HWY_INLINE void read_across(ReadF32, const std::byte* lines, int64_t line_bytes, int64_t j,
                            const auto& use) {
#pragma GCC unroll 2
  for (int first = 0; first < 8; first += 4) {
    const WordsAcross words = words_across(lines + 4 * (j + first), line_bytes);
#pragma GCC unroll 4
    for (int n = 0; n < 4; ++n) use(first + n, hn::BitCast(tag, words[n]));
  }
}

HWY_INLINE void read_across(ReadBf16, const std::byte* lines, int64_t line_bytes, int64_t j,
                            const auto& use) {
  const WordsAcross words = words_across(lines + 2 * j, line_bytes);
  const Ints upper = hn::Set(int_tag, static_cast<int32_t>(0xFFFF'0000));
#pragma GCC unroll 4
  for (int n = 0; n < 4; ++n) {
    use(2 * n, hn::BitCast(tag, hn::ShiftLeft<16>(words[n])));
    use(2 * n + 1, hn::BitCast(tag, hn::And(words[n], upper)));
  }
}

HWY_INLINE void read_across(ReadF16, const std::byte* lines, int64_t line_bytes, int64_t j,
                            const auto& use) {
  const WordsAcross words = words_across(lines + 2 * j, line_bytes);
#pragma GCC unroll 4
  for (int n = 0; n < 4; ++n) {
    use(2 * n, widen_low_halves(words[n]));
    use(2 * n + 1, widen_low_halves(hn::ShiftRight<16>(words[n])));
  }
}

HWY_INLINE void read_across(ReadQ8, const std::byte* lines, int64_t line_bytes, uint64_t j,
                            const auto& use) {
  const std::byte* blocks = lines + j / quantization_block * sizeof(Q8Block);
  const Lanes scales = scales_across(blocks, line_bytes);
  const std::byte* levels = blocks + offsetof(Q8Block, levels);
  each_level(words_across(levels, line_bytes), scales, 0, use);
  each_level(words_across(levels + 16, line_bytes), scales, 16, use);
}

HWY_INLINE void read_across(ReadQ4, const std::byte* lines, int64_t line_bytes, uint64_t j,
                            const auto& use) {
  const std::byte* blocks = lines + j / quantization_block * sizeof(Q4Block);
  const Lanes scales = scales_across(blocks, line_bytes);
  const WordsAcross codes = words_across(blocks + offsetof(Q4Block, codes), line_bytes);
  const hn::Repartition<int8_t, decltype(tag)> bytes;
  const auto table = hn::BitCast(int_tag, hn::LoadDup128(bytes, q4_levels.data()));
  const Ints low_halves = hn::Set(int_tag, 0x0F0F'0F0F);
  WordsAcross first{};
  WordsAcross second{};
#pragma GCC unroll 4
  for (int n = 0; n < 4; ++n) {
    first[n] = hn::TableLookupBytes(table, hn::And(codes[n], low_halves));
    second[n] = hn::TableLookupBytes(table, hn::And(hn::ShiftRight<4>(codes[n]), low_halves));
  }
  each_level(first, scales, 0, use);
  each_level(second, scales, 16, use);
}
