// The elementary functions of `Lanes`, valid for every float and good to a few units in the last
// place. Highway's own round differently where there is no fused multiply-add, and between its
// releases. simd.cpp includes this once per instruction set.

using Integers = hn::Vec<hn::RebindToSigned<decltype(tag)>>;
constexpr hn::RebindToSigned<decltype(tag)> integer_tag;

HWY_INLINE Integers bits_of(Lanes x) { return hn::BitCast(integer_tag, x.v); }
HWY_INLINE Integers integers(int32_t x) { return hn::Set(integer_tag, x); }

/// Adding this to a small number rounds it to an integer, which the sum's low bits then hold.
constexpr double rounder = 0x1.8p23;
/// log 2 in two parts. The first is so short that its product with an exponent is exact.
constexpr double log2_high = 355.0 / 512;
constexpr double log2_low = std::numbers::ln2 - log2_high;

/// Horner's rule, from the highest power's coefficient down.
HWY_INLINE Lanes polynomial(Lanes x, double highest, auto... rest) {
  Lanes sum = highest;
  ((sum = fused(sum, x, rest)), ...);
  return sum;
}

/// `f` of each lane, one at a time.
Lanes lanewise(float (*f)(float, float), Lanes a, Lanes b) {
  std::array<float, width> x;
  std::array<float, width> y;
  Whole{0}.store(x.data(), a);
  Whole{0}.store(y.data(), b);
  for (int64_t i = 0; i < width; ++i) x[i] = f(x[i], y[i]);
  return Whole{0}.load(x.data());
}

/// `fast` in the lanes that are `valid`, and the C library's `Slow(x)` in the others. That computes
/// in f64, so its versions and processors round alike.
template <double (*Slow)(double)>
HWY_INLINE Lanes patched(Lanes x, Mask valid, Lanes fast) {
  if (HWY_LIKELY(all(valid))) return fast;
  return select(valid, fast,
                lanewise([](float a, float) { return static_cast<float>(Slow(double{a})); }, x, x));
}

/// exp(x) = 2^n exp(r), with r within half of log 2.
HWY_INLINE Lanes exp(Lanes x) {
  // From -104 down the result is 0, and from 89 up it overflows by itself.
#if HWY_ARCH_X86 && !TROUPE_IS_PLAIN
  const Lanes kept = smaller(89, larger(-105, x));  // These give their second operand for a NaN.
#else
  const Lanes kept = select(x < -105, -105, select(x > 89, 89, x));
#endif
  const Lanes rounded = fused(kept, std::numbers::log2e, rounder);
  const Lanes n = rounded - rounder;
  const Lanes r = fused(n, -log2_low, fused(n, -log2_high, kept));
  const Lanes series =
      polynomial(r, 1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1.0, 1.0);
  // 2^n may be no float, so it comes in two factors. Only the second product can round. The
  // rounder's own bits are shifted out.
  const Integers exponents = hn::Add(bits_of(rounded), integers(2 * 127));
  const Integers half = hn::ShiftRight<1>(exponents);
  const auto power = [](Integers exponent) HWY_ATTR {
    const auto word = hn::BitCast(hn::RebindToUnsigned<decltype(tag)>(), exponent);
    return Lanes(hn::BitCast(tag, hn::ShiftLeft<23>(word)));
  };
  return series * power(half) * power(hn::Sub(exponents, half));
}

/// For a normal, positive x = 2^n m, with m within a factor of sqrt 2 of 1. The series is that of
/// log m = 2 atanh((m - 1) / (m + 1)).
HWY_INLINE Lanes normal_log(Lanes x) {
  constexpr auto lowest = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  const Integers above = hn::Sub(bits_of(x), integers(lowest));
  const Lanes n = hn::ConvertTo(tag, hn::ShiftRight<23>(above));
  const Lanes m = hn::BitCast(tag, hn::Add(hn::And(above, integers(0x7F'FFFF)), integers(lowest)));
  const Lanes s = (m - 1) / (m + 1);
  const Lanes tail = s * s * s * polynomial(s * s, 2.0 / 9, 2.0 / 7, 2.0 / 5, 2.0 / 3);
  return fused(n, log2_high, fused(s, 2, fused(n, log2_low, tail)));
}

HWY_INLINE Lanes log(Lanes x) {
  const Mask valid = x >= std::numeric_limits<float>::min() && x < infinity;
  return patched<::log>(x, valid, normal_log(select(valid, x, 1)));
}

// The second term makes up for what rounding 1 + x has lost.
HWY_INLINE Lanes log1p(Lanes x) {
  const Mask valid = x > -1 && x < 1e30;
  const Lanes sum = 1 + select(valid, x, 0);
  return patched<::log1p>(x, valid, select(sum == 1, x, normal_log(sum) + (x - (sum - 1)) / sum));
}

/// sin(x + quarters * pi / 2), from the sine or the cosine of x's remainder by pi / 2.
HWY_INLINE Lanes shifted_sine(Lanes x, int32_t quarters) {
  const Lanes rounded = fused(x, 2 * std::numbers::inv_pi, rounder);
  const Lanes n = rounded - rounder;
  const Lanes r = fused(n, 0x1.ee59dap-50, fused(n, 0x1.777a5cp-25, fused(n, -0x1.921fb6p0, x)));
  const Lanes s = r * r;
  const Lanes sine = fused(r * s, polynomial(s, 1.0 / 362880, -1.0 / 5040, 1.0 / 120, -1.0 / 6), r);
  const Lanes cosine = polynomial(s, -1.0 / 3628800, 1.0 / 40320, -1.0 / 720, 1.0 / 24, -0.5, 1.0);
  const Integers quadrant = hn::Add(bits_of(rounded), integers(quarters));
  const auto has = [&](int32_t bit) HWY_ATTR {
    return Mask{hn::RebindMask(tag, hn::TestBit(quadrant, integers(bit)))};
  };
  const Lanes magnitude = select(has(1), cosine, sine);
  return select(has(2), -magnitude, magnitude);
}

HWY_INLINE Lanes sin(Lanes x) {
  const Mask valid = abs(x) < 0x1p19;
  return patched<::sin>(x, valid, select(x == 0, x, shifted_sine(select(valid, x, 0), 0)));
}

HWY_INLINE Lanes cos(Lanes x) {
  const Mask valid = abs(x) < 0x1p19;
  return patched<::cos>(x, valid, shifted_sine(select(valid, x, 0), 1));
}

// Near 0, where the formula would cancel, the Taylor series takes over.
HWY_INLINE Lanes tanh(Lanes x) {
  const Lanes s = x * x;
  const Lanes far = 1 - 2 / (exp(2 * abs(x)) + 1);
  const Lanes near = abs(x) * polynomial(s, 21844.0 / 6081075, -1382.0 / 155925, 62.0 / 2835,
                                         -17.0 / 315, 2.0 / 15, -1.0 / 3, 1.0);
  return hn::CopySign(select(s < 0.2, near, far).v, x.v);
}

HWY_INLINE Lanes pow(Lanes a, Lanes b) {
  return lanewise(
      [](float x, float y) { return static_cast<float>(std::pow(double{x}, double{y})); }, a, b);
}

// Abramowitz and Stegun's 7.1.26, which is within 1.5e-7. Near 0, where that would be a large
// relative error, the Taylor series takes over.
HWY_INLINE Lanes erf(Lanes x) {
  const Lanes t = 1 / fused(0.3275911, abs(x), 1);
  const Lanes series =
      polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592);
  const Lanes s = x * x;
  const Lanes far = hn::CopySign(fused(-t * series, exp(-s), 1).v, x.v);
  const Lanes near = polynomial(s, 1.0 / 216, -1.0 / 42, 1.0 / 10, -1.0 / 3, 1.0);
  return select(s < 0.16, 2 * std::numbers::inv_sqrtpi * x * near, far);
}
