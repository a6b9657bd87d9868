// A SIMD vector of floats that reads like a number, and loops over arrays of them. simd.cpp
// includes this once per instruction set, inside that set's namespace.

namespace hn = hwy::HWY_NAMESPACE;

#undef TROUPE_IS_AVX512
#define TROUPE_IS_AVX512 (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)

constexpr hn::ScalableTag<float> tag;
constexpr auto width = static_cast<int64_t>(hn::MaxLanes(tag));
constexpr double infinity = std::numeric_limits<double>::infinity();

struct Lanes {
  hn::Vec<decltype(tag)> v;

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
HWY_INLINE float total(Lanes x) { return hn::GetLane(hn::SumOfLanes(tag, x.v)); }
HWY_INLINE float largest(Lanes x) { return hn::GetLane(hn::MaxOfLanes(tag, x.v)); }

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

#if TROUPE_IS_AVX512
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

/// The sum of `term(place)` over `n` elements, in four chains that hide the latency of adding.
template <class Term>
HWY_INLINE float sum_of(int64_t n, const Term& term) {
  std::array<Lanes, 4> sums{0, 0, 0, 0};
  int64_t i = 0;
  for (; i + 4 * width <= n; i += 4 * width) {
    for (int chain = 0; chain < 4; ++chain)
      sums[chain] = sums[chain] + term(Whole{i + chain * width});
  }
  for (; i + width <= n; i += width) sums[0] = sums[0] + term(Whole{i});
  if (const Rest rest{i, n - i}; i < n) sums[1] = sums[1] + rest.inside(term(rest), 0);
  return total((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// -- Functions -----------------------------------------------------------------------------------
// Highway's math functions are valid only on a stated range. These wrappers are valid for every
// float, as the C library's functions are.

/// `f` of each lane, one at a time.
Lanes lanewise(float (*f)(float, float), Lanes a, Lanes b) {
  std::array<float, width> x;
  std::array<float, width> y;
  Whole{0}.store(x.data(), a);
  Whole{0}.store(y.data(), b);
  for (int64_t i = 0; i < width; ++i) x[i] = f(x[i], y[i]);
  return Whole{0}.load(x.data());
}

/// `fast` in the lanes that are `valid`, and the C library's `Slow(x)` in the others.
template <float (*Slow)(float)>
HWY_INLINE Lanes patched(Lanes x, Mask valid, Lanes fast) {
  if (HWY_LIKELY(all(valid))) return fast;
  return select(valid, fast, lanewise([](float a, float) { return Slow(a); }, x, x));
}

/// `x` where that is `valid`, and otherwise a number that every function takes.
HWY_INLINE auto guarded(Lanes x, Mask valid) { return select(valid, x, 1).v; }

/// `x` clamped to the bounds. NaN becomes `low`, because Highway would convert a NaN to an integer.
HWY_INLINE auto bounded(Lanes x, Lanes low, Lanes high) {
  return select(x > low, smaller(x, high), low).v;
}

HWY_INLINE Lanes exp(Lanes x) {
  // From -104 down the result is 0, and from 89 up it overflows by itself.
#if TROUPE_IS_AVX512
  // Computes 2^n exp(r), in half the instructions of Highway's exp. x86's min and max return their
  // second operand if either is NaN, so this clamp keeps a NaN.
  const Lanes kept = smaller(89, larger(-105, x));
  const Lanes n = hn::Round((kept * std::numbers::log2e).v);
  const Lanes r =
      hn::MulAdd(n.v, Lanes(2.12194440e-4).v, hn::MulAdd(n.v, Lanes(-0.693359375).v, kept.v));
  Lanes series = 1.0 / 5040;
  for (const double term : {1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1.0, 1.0}) {
    series = hn::MulAdd(series.v, r.v, Lanes(term).v);
  }
  return decltype(x.v){_mm512_scalef_ps(series.v.raw, n.v.raw)};
#else
  return select(x == x, hn::Exp(tag, bounded(x, -105, 89)), x);
#endif
}

HWY_INLINE Lanes log(Lanes x) {
  const Mask valid = x > 0 && x < infinity;
  return patched<logf>(x, valid, hn::Log(tag, guarded(x, valid)));
}

HWY_INLINE Lanes log1p(Lanes x) {
  const Mask valid = x > -1 && x < 1e30;
  return patched<log1pf>(x, valid, hn::Log1p(tag, guarded(x, valid)));
}

HWY_INLINE Lanes sin(Lanes x) {
  const Mask valid = abs(x) < 30000;
  return patched<sinf>(x, valid, hn::Sin(tag, guarded(x, valid)));
}

HWY_INLINE Lanes cos(Lanes x) {
  const Mask valid = abs(x) < 30000;
  return patched<cosf>(x, valid, hn::Cos(tag, guarded(x, valid)));
}

HWY_INLINE Lanes tanh(Lanes x) { return select(x == x, hn::Tanh(tag, bounded(x, -20, 20)), x); }

HWY_INLINE Lanes pow(Lanes a, Lanes b) { return lanewise(powf, a, b); }

// Abramowitz and Stegun's 7.1.26, which is within 1.5e-7. Near 0, where that would be a large
// relative error, the Taylor series takes over.
HWY_INLINE Lanes erf(Lanes x) {
  const Lanes t = 1 / (1 + 0.3275911 * abs(x));
  const Lanes series =
      0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
  const Lanes s = x * x;
  const Lanes far = hn::CopySign((1 - t * series * exp(-s)).v, x.v);
  const Lanes near = 1 + s * (-1.0 / 3 + s * (1.0 / 10 + s * (-1.0 / 42 + s * (1.0 / 216))));
  return select(s < 0.16, 2 * std::numbers::inv_sqrtpi * x * near, far);
}
