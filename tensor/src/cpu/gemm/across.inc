// Reads a factor across its lines, so that each lane of a vector follows one line. A weight is
// stored with a line for each result, so this is how a product meets it.
//
// The lines are transposed while they are still packed, as 32-bit words, and each word is taken
// apart afterwards. So one shuffle serves two numbers of 16 bits, four of 8, or eight of 4.
// tiles.cpp includes this once per vector instruction set.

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

/// One *step* of each line, as words. `load` takes the step that begins with number j, and `number`
/// gives part n of one of its words.
template <class Read>
struct Across;

/// For numbers of 32 or 16 bits.
template <int PerWord>
struct PlainAcross {
  static constexpr int per_word = PerWord;
  static constexpr int step = 4 * per_word;

  WordsAcross words;

  HWY_INLINE void load(const std::byte* lines, int64_t line_bytes, int64_t j) {
    words = words_across(lines + j * (4 / per_word), line_bytes);
  }
};

template <>
struct Across<ReadF32> : PlainAcross<1> {
  HWY_INLINE Lanes number(int word, int /*n*/) const { return hn::BitCast(tag, words[word]); }
};

template <>
struct Across<ReadF16> : PlainAcross<2> {
  HWY_INLINE Lanes number(int word, int n) const {
    return widen_low_halves(n == 0 ? words[word] : hn::ShiftRight<16>(words[word]));
  }
};

template <>
struct Across<ReadBf16> : PlainAcross<2> {
  HWY_INLINE Lanes number(int word, int n) const {
    const Ints upper = hn::Set(int_tag, static_cast<int32_t>(0xFFFF'0000));
    return hn::BitCast(tag, n == 0 ? hn::ShiftLeft<16>(words[word]) : hn::And(words[word], upper));
  }
};

/// A block's levels, as signed bytes. A byte at the top of an empty word is 2^24 times too large,
/// which the scales make up for, exactly.
template <class Block>
struct BlocksAcross {
  static constexpr int per_word = 4;
  static constexpr int step = quantization_block;

  std::array<Ints, 8> words;
  decltype(Lanes::v) scales;

  /// Returns where the first line's block goes on.
  HWY_INLINE const std::byte* load_scales(const std::byte* lines, int64_t line_bytes, uint64_t j) {
    static_assert(offsetof(Block, scale) == 0);
    const std::byte* blocks = lines + j / step * sizeof(Block);
    scales = (widen_low_halves(words_across(blocks, line_bytes)[0]) * 0x1p-24).v;
    return blocks + sizeof(Half);
  }

  HWY_INLINE Lanes number(int word, int n) const {
    // In a lookup, a byte with its highest bit set stands for zero.
    const auto pick = [n](uint32_t first) { return (first + n) << 24 | 0x80'8080; };
    alignas(16) const std::array<uint32_t, 4> picks{pick(0), pick(4), pick(8), pick(12)};
    const hn::RebindToUnsigned<decltype(tag)> unsigned_tag;
    const Ints from = hn::BitCast(int_tag, hn::LoadDup128(unsigned_tag, picks.data()));
    return hn::Mul(scales, hn::ConvertTo(tag, hn::TableLookupBytesOr0(words[word], from)));
  }
};

template <>
struct Across<ReadQ8> : BlocksAcross<Q8Block> {
  HWY_INLINE void load(const std::byte* lines, int64_t line_bytes, int64_t j) {
    const std::byte* levels = load_scales(lines, line_bytes, j);
    const WordsAcross first = words_across(levels, line_bytes);
    const WordsAcross second = words_across(levels + 16, line_bytes);
#pragma GCC unroll 4
    for (int n = 0; n < 4; ++n) {
      words[n] = first[n];
      words[n + 4] = second[n];
    }
  }
};

template <>
struct Across<ReadQ4> : BlocksAcross<Q4Block> {
  HWY_INLINE void load(const std::byte* lines, int64_t line_bytes, int64_t j) {
    const WordsAcross codes = words_across(load_scales(lines, line_bytes, j), line_bytes);
    const hn::Repartition<int8_t, decltype(tag)> bytes;
    const Ints table = hn::BitCast(int_tag, hn::LoadDup128(bytes, q4_levels.data()));
    const Ints low_halves = hn::Set(int_tag, 0x0F0F'0F0F);
#pragma GCC unroll 4
    for (int n = 0; n < 4; ++n) {
      words[n] = hn::TableLookupBytes(table, hn::And(codes[n], low_halves));
      words[n + 4] = hn::TableLookupBytes(table, hn::And(hn::ShiftRight<4>(codes[n]), low_halves));
    }
  }
};
