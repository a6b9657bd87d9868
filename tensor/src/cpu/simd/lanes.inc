// A SIMD vector of floats that reads like a number, and loops over arrays of them. A source file
// includes this once per instruction set, inside that set's namespace.
//
// Every set gives the same bits. Each lane does what IEEE 754 defines, a product and a sum are
// fused only by `fused`, and sums across lanes have one order.

namespace hn = hwy::HWY_NAMESPACE;

#undef TROUPE_IS_PLAIN
#define TROUPE_IS_PLAIN (HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128)

constexpr hn::ScalableTag<float> tag;
constexpr auto width = static_cast<int64_t>(hn::MaxLanes(tag));
constexpr double infinity = std::numeric_limits<double>::infinity();

struct Lanes {
  hn::Vec<decltype(tag)> v;

  /// Zero, for arrays. Write those with braces, or `std::array` constructs them outside this
  /// instruction set.
  HWY_INLINE Lanes() : v(hn::Zero(tag)) {}
  HWY_INLINE Lanes(decltype(v) vector) : v(vector) {}
  HWY_INLINE Lanes(double x) : v(hn::Set(tag, static_cast<float>(x))) {}
};

struct Mask {
  hn::Mask<decltype(tag)> m;
};

HWY_INLINE Lanes operator+(Lanes a, Lanes b) { return hn::Add(a.v, b.v); }
HWY_INLINE Lanes operator-(Lanes a, Lanes b) { return hn::Sub(a.v, b.v); }
HWY_INLINE Lanes operator*(Lanes a, Lanes b) { return hn::Mul(a.v, b.v); }
HWY_INLINE Lanes operator/(Lanes a, Lanes b) { return hn::Div(a.v, b.v); }
HWY_INLINE Lanes operator-(Lanes x) { return hn::Neg(x.v); }
HWY_INLINE Mask operator==(Lanes a, Lanes b) { return {hn::Eq(a.v, b.v)}; }
HWY_INLINE Mask operator!=(Lanes a, Lanes b) { return {hn::Not(hn::Eq(a.v, b.v))}; }
HWY_INLINE Mask operator<(Lanes a, Lanes b) { return {hn::Lt(a.v, b.v)}; }
HWY_INLINE Mask operator<=(Lanes a, Lanes b) { return {hn::Le(a.v, b.v)}; }
HWY_INLINE Mask operator>(Lanes a, Lanes b) { return b < a; }
HWY_INLINE Mask operator>=(Lanes a, Lanes b) { return b <= a; }
HWY_INLINE Mask operator&&(Mask a, Mask b) { return {hn::And(a.m, b.m)}; }
HWY_INLINE Mask operator||(Mask a, Mask b) { return {hn::Or(a.m, b.m)}; }
HWY_INLINE Lanes select(Mask mask, Lanes a, Lanes b) { return hn::IfThenElse(mask.m, a.v, b.v); }
HWY_INLINE bool all(Mask mask) { return hn::AllTrue(tag, mask.m); }

HWY_INLINE Lanes abs(Lanes x) { return hn::Abs(x.v); }
HWY_INLINE Lanes sqrt(Lanes x) { return hn::Sqrt(x.v); }
HWY_INLINE Lanes floor(Lanes x) { return hn::Floor(x.v); }
HWY_INLINE Lanes larger(Lanes a, Lanes b) { return hn::Max(a.v, b.v); }
HWY_INLINE Lanes smaller(Lanes a, Lanes b) { return hn::Min(a.v, b.v); }
HWY_INLINE float largest(Lanes x) { return hn::GetLane(hn::MaxOfLanes(tag, x.v)); }

/// a b + c, rounded once.
#if TROUPE_IS_PLAIN
// The product is exact in f64. Rounding the f64 sum again is wrong only if that lies halfway
// between two floats or is subnormal, and only then is the C library's slow emulation needed.
HWY_INLINE float fused(float a, float b, float c) {
  const double sum = static_cast<double>(a) * b + c;
  const bool is_halfway = (std::bit_cast<uint64_t>(sum) & 0x1FFF'FFFF) == 0x1000'0000;
  const bool is_tiny = std::abs(sum) < std::numeric_limits<float>::min() && sum != 0;
  return HWY_UNLIKELY(is_halfway || is_tiny) ? std::fma(a, b, c) : static_cast<float>(sum);
}

HWY_NOINLINE Lanes fused(Lanes a, Lanes b, Lanes c) {
  using Floats = std::array<float, width>;
  const auto x = std::bit_cast<Floats>(a);
  const auto y = std::bit_cast<Floats>(b);
  auto sums = std::bit_cast<Floats>(c);
  for (int64_t i = 0; i < width; ++i) sums[i] = fused(x[i], y[i], sums[i]);
  return hn::LoadU(tag, sums.data());
}
#else
HWY_INLINE Lanes fused(Lanes a, Lanes b, Lanes c) { return hn::MulAdd(a.v, b.v, c.v); }
#endif

// -- Loops ---------------------------------------------------------------------------------------

/// A position in a loop's arrays at which a whole vector fits.
struct Whole {
  int64_t first;

  HWY_INLINE Lanes load(const float* x) const { return hn::LoadU(tag, x + first); }
  HWY_INLINE void store(float* x, Lanes value) const { hn::StoreU(value.v, tag, x + first); }
  HWY_INLINE static Lanes inside(Lanes value, Lanes /*outside*/) { return value; }
};

/// The position of the last few elements, which fill only part of a vector.
struct Rest {
  int64_t first, count;

#if HWY_ARCH_X86 && !TROUPE_IS_PLAIN
  HWY_INLINE Lanes load(const float* x) const {
    return hn::MaskedLoad(hn::FirstN(tag, count), tag, x + first);
  }
  HWY_INLINE void store(float* x, Lanes value) const {
    hn::BlendedStore(value.v, hn::FirstN(tag, count), tag, x + first);
  }
#else
  HWY_INLINE Lanes load(const float* x) const {
    std::array<float, width> padded{};
    std::copy_n(x + first, count, padded.begin());
    return hn::LoadU(tag, padded.data());
  }
  HWY_INLINE void store(float* x, Lanes value) const {
    std::array<float, width> padded;
    hn::StoreU(value.v, tag, padded.data());
    std::copy_n(padded.begin(), count, x + first);
  }
#endif
  /// `value` in the lanes that hold elements, and `outside` in the padding.
  HWY_INLINE Lanes inside(Lanes value, Lanes outside) const {
    return select({hn::FirstN(tag, count)}, value, outside);
  }
};

/// Calls `body(place)` for each vector of `n` elements.
template <class Body>
HWY_INLINE void each(int64_t n, const Body& body) {
  int64_t i = 0;
  for (; i + width <= n; i += width) body(Whole{i});
  if (i < n) body(Rest{i, n - i});
}

/// The sum of `term(place)` over `n` elements. Element i goes to partial sum i % 32, and those are
/// folded in halves, so the order is the same at every vector width.
template <class Term>
HWY_INLINE float sum_of(int64_t n, const Term& term) {
  constexpr int64_t partials = 32;
  constexpr int64_t chains = partials / width;
  std::array<Lanes, chains> sums{};
  int64_t i = 0;
  for (; !TROUPE_IS_PLAIN && i + partials <= n; i += partials) {
#pragma GCC unroll 8
    for (int64_t c = 0; c < chains; ++c) sums[c] = sums[c] + term(Whole{i + c * width});
  }

  std::array<float, partials> folded;
#pragma GCC unroll 8
  for (int64_t c = 0; c < chains; ++c) Whole{c * width}.store(folded.data(), sums[c]);
  for (; i < n; i += width) {
    const Rest rest{i, std::min(width, n - i)};
    const Whole partial{i % partials};
    partial.store(folded.data(), partial.load(folded.data()) + rest.inside(term(rest), 0));
  }
#pragma GCC unroll 5
  for (int64_t half = partials / 2; half > 0; half /= 2) {
    for (int64_t j = 0; j < half; ++j) folded[j] += folded[j + half];
  }
  return folded[0];
}

/// To the nearest even bf16, as `BFloat16` rounds.
HWY_INLINE Lanes round_to_bf16(Lanes x) {
  const hn::RebindToUnsigned<decltype(tag)> words;
  const auto bits = hn::BitCast(words, x.v);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  const auto rounded = hn::Add(hn::Add(bits, hn::Set(words, 0x7FFF)), odd);
  const auto quiet = hn::Or(bits, hn::Set(words, 0x40'0000));
  const auto chosen = hn::IfThenElse(hn::RebindMask(words, (x == x).m), rounded, quiet);
  return hn::BitCast(tag, hn::And(chosen, hn::Set(words, 0xFFFF'0000)));
}
