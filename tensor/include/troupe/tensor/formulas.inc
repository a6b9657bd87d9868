// Troupe's own: not part of the compatibility promise.
//
// Every elementwise formula and its gradients, written once for any number type `T`: a plain number
// or a SIMD vector. So there are no branches here, only `select`.
//
// `value` takes the operands. `grad0`, `grad1` and `grad2` take the result's gradient `g` and the
// operands, and give that operand's gradient; one that is left out is zero.
//
// This file has no include guard: see formulas.hpp.

// clang-format off
#define TROUPE_FORMULA template <class T> TROUPE_ANYWHERE static T

template <class T>
TROUPE_ANYWHERE T flag(decltype(T(0) < T(0)) condition) { return select(condition, T(1), T(0)); }
template <class T>
TROUPE_ANYWHERE T logistic(T x) { return T(1) / (T(1) + exp(-x)); }

// -- Arithmetic ----------------------------------------------------------------------------------

struct Add : Formula<2, Domain::number> {
  static constexpr bool passes_gradient = true;
  TROUPE_FORMULA value(T a, T b) { return a + b; }
};

struct Sub : Formula<2, Domain::number> {
  TROUPE_FORMULA value(T a, T b) { return a - b; }
  TROUPE_FORMULA grad0(T g, Unused, Unused) { return g; }
  TROUPE_FORMULA grad1(T g, Unused, Unused) { return -g; }
};

struct Mul : Formula<2, Domain::number> {
  TROUPE_FORMULA value(T a, T b) { return a * b; }
  TROUPE_FORMULA grad0(T g, Unused, T b) { return g * b; }
  TROUPE_FORMULA grad1(T g, T a, Unused) { return g * a; }
};

struct Div : Formula<2, Domain::real> {
  TROUPE_FORMULA value(T a, T b) { return a / b; }
  TROUPE_FORMULA grad0(T g, Unused, T b) { return g / b; }
  TROUPE_FORMULA grad1(T g, T a, T b) { return -g * (a / b / b); }
};

struct Pow : Formula<2, Domain::real> {
  TROUPE_FORMULA value(T a, T b) { return pow(a, b); }
  TROUPE_FORMULA grad0(T g, T a, T b) { return select(b == T(0), T(0), g * b * pow(a, b - T(1))); }
  TROUPE_FORMULA grad1(T g, T a, T b) {
    return select(a == T(0) && b >= T(0), T(0), g * pow(a, b) * log(a));
  }
};

// NaN wins in both, and equal operands share the gradient.
// NOLINTBEGIN(misc-redundant-expression): only NaN differs from itself.
struct Maximum : Formula<2, Domain::number> {
  TROUPE_FORMULA value(T a, T b) { return select(a > b || a != a, a, b); }
  TROUPE_FORMULA grad0(T g, T a, T b) { return select(a == b, g / T(2), select(a < b, T(0), g)); }
  TROUPE_FORMULA grad1(T g, T a, T b) { return grad0(g, b, a); }
};

struct Minimum : Formula<2, Domain::number> {
  TROUPE_FORMULA value(T a, T b) { return select(a < b || a != a, a, b); }
  TROUPE_FORMULA grad0(T g, T a, T b) { return Maximum::grad0(g, b, a); }
  TROUPE_FORMULA grad1(T g, T a, T b) { return Maximum::grad0(g, a, b); }
};
// NOLINTEND(misc-redundant-expression)

struct Clamp : Formula<3, Domain::number> {
  TROUPE_FORMULA value(T x, T low, T high) { return Minimum::value(Maximum::value(x, low), high); }
  TROUPE_FORMULA grad0(T g, T x, T low, T high) { return select(x >= low && x <= high, g, T(0)); }
  TROUPE_FORMULA grad1(T g, T x, T low, T high) { return select(x < low && low < high, g, T(0)); }
  TROUPE_FORMULA grad2(T g, T x, T low, T high) { return select(x > high || high < low, g, T(0)); }
};

struct Where : Formula<3, Domain::number> {
  TROUPE_FORMULA value(T condition, T a, T b) { return select(condition != T(0), a, b); }
  TROUPE_FORMULA grad1(T g, T condition, Unused, Unused) { return value(condition, g, T(0)); }
  TROUPE_FORMULA grad2(T g, T condition, Unused, Unused) { return value(condition, T(0), g); }
};

// -- Functions of one operand --------------------------------------------------------------------

struct Neg : Formula<1, Domain::number> {
  TROUPE_FORMULA value(T x) { return -x; }
  TROUPE_FORMULA grad0(T g, Unused) { return -g; }
};

struct Sign : Formula<1, Domain::number> {
  TROUPE_FORMULA value(T x) { return flag<T>(x > T(0)) - flag<T>(x < T(0)); }
};

struct Abs : Formula<1, Domain::number> {
  TROUPE_FORMULA value(T x) { return abs(x); }
  TROUPE_FORMULA grad0(T g, T x) { return g * Sign::value(x); }
};

struct Square : Formula<1, Domain::number> {
  TROUPE_FORMULA value(T x) { return x * x; }
  TROUPE_FORMULA grad0(T g, T x) { return T(2) * g * x; }
};

struct Floor : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return floor(x); }
};

struct Sqrt : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return sqrt(x); }
  TROUPE_FORMULA grad0(T g, T x) { return g / (T(2) * sqrt(x)); }
};

struct Rsqrt : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return T(1) / sqrt(x); }
  TROUPE_FORMULA grad0(T g, T x) { return T(-0.5) * g * value(x) / x; }
};

struct Exp : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return exp(x); }
  TROUPE_FORMULA grad0(T g, T x) { return g * exp(x); }
};

struct Log : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return log(x); }
  TROUPE_FORMULA grad0(T g, T x) { return g / x; }
};

struct Log1p : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return log1p(x); }
  TROUPE_FORMULA grad0(T g, T x) { return g / (T(1) + x); }
};

struct Sin : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return sin(x); }
  TROUPE_FORMULA grad0(T g, T x) { return g * cos(x); }
};

struct Cos : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return cos(x); }
  TROUPE_FORMULA grad0(T g, T x) { return -g * sin(x); }
};

struct Erf : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return erf(x); }
  TROUPE_FORMULA grad0(T g, T x) { return g * T(2 * std::numbers::inv_sqrtpi) * exp(-x * x); }
};

// -- Activations ---------------------------------------------------------------------------------

struct Tanh : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return tanh(x); }
  TROUPE_FORMULA grad0(T g, T x) { return g * (T(1) - Square::value(tanh(x))); }
};

struct Sigmoid : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return logistic(x); }
  TROUPE_FORMULA grad0(T g, T x) {
    const T s = logistic(x);
    return g * s * (T(1) - s);
  }
};

struct Relu : Formula<1, Domain::number> {
  TROUPE_FORMULA value(T x) { return select(x <= T(0), T(0), x); }
  TROUPE_FORMULA grad0(T g, T x) { return select(x <= T(0), T(0), g); }
};

struct LeakyRelu : Formula<2, Domain::real> {
  TROUPE_FORMULA value(T x, T slope) { return select(x > T(0), x, slope * x); }
  TROUPE_FORMULA grad0(T g, T x, T slope) { return select(x > T(0), g, slope * g); }
};

struct Silu : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return x * logistic(x); }
  TROUPE_FORMULA grad0(T g, T x) {
    const T s = logistic(x);
    return g * s * (T(1) + x * (T(1) - s));
  }
};

struct Swiglu : Formula<2, Domain::real> {
  TROUPE_FORMULA value(T gate, T up) { return Silu::value(gate) * up; }
  TROUPE_FORMULA grad0(T g, T gate, T up) { return Silu::grad0(g * up, gate); }
  TROUPE_FORMULA grad1(T g, T gate, Unused) { return g * Silu::value(gate); }
};

struct Softplus : Formula<1, Domain::real> {
  TROUPE_FORMULA value(T x) { return Relu::value(x) + log1p(exp(-abs(x))); }
  TROUPE_FORMULA grad0(T g, T x) { return g * logistic(x); }
};

struct Gelu : Formula<1, Domain::real> {
  static constexpr double root_half = std::numbers::sqrt2 / 2;
  TROUPE_FORMULA cdf(T x) { return T(0.5) * (T(1) + erf(x * T(root_half))); }
  TROUPE_FORMULA value(T x) { return x * cdf(x); }
  TROUPE_FORMULA grad0(T g, T x) {
    return g * (cdf(x) + x * T(root_half * std::numbers::inv_sqrtpi) * exp(T(-0.5) * x * x));
  }
};

// (1 + tanh(u)) / 2 equals logistic(2u), which costs one exp and one division.
struct GeluTanh : Formula<1, Domain::real> {
  static constexpr double linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  static constexpr double cubic = 0.044715 * linear;
  TROUPE_FORMULA gate(T x) { return logistic(x * (T(linear) + T(cubic) * x * x)); }
  TROUPE_FORMULA value(T x) { return x * gate(x); }
  TROUPE_FORMULA grad0(T g, T x) {
    const T s = gate(x);
    // `bend` is 0 for large |x|, so it is multiplied in before x * x can overflow.
    const T bend = s * (T(1) - s) * x;
    return g * (s + bend * T(linear) + bend * x * x * T(3 * cubic));
  }
};

// -- Comparisons and logic -----------------------------------------------------------------------

struct Equal : Formula<2, Domain::predicate> {
  TROUPE_FORMULA value(T a, T b) { return flag<T>(a == b); }
};

struct NotEqual : Formula<2, Domain::predicate> {
  TROUPE_FORMULA value(T a, T b) { return flag<T>(a != b); }
};

struct Less : Formula<2, Domain::predicate> {
  TROUPE_FORMULA value(T a, T b) { return flag<T>(a < b); }
};

struct LessEqual : Formula<2, Domain::predicate> {
  TROUPE_FORMULA value(T a, T b) { return flag<T>(a <= b); }
};

struct And : Formula<2, Domain::predicate> {
  TROUPE_FORMULA value(T a, T b) { return flag<T>(a != T(0) && b != T(0)); }
};

struct Or : Formula<2, Domain::predicate> {
  TROUPE_FORMULA value(T a, T b) { return flag<T>(a != T(0) || b != T(0)); }
};

// -- Random numbers ------------------------------------------------------------------------------

struct Dropout : Formula<3, Domain::real> {
  TROUPE_FORMULA value(T x, T uniform, T p) { return x * select(uniform < p, T(0), T(1) / (T(1) - p)); }
};

struct BoxMuller : Formula<2, Domain::real> {
  TROUPE_FORMULA value(T u, T v) { return sqrt(T(-2) * log(T(1) - u)) * cos(T(2 * std::numbers::pi) * v); }
};

using All = List<Add, Sub, Mul, Div, Pow, Maximum, Minimum, Clamp, Where, Neg, Sign, Abs, Square,
                 Floor, Sqrt, Rsqrt, Exp, Log, Log1p, Sin, Cos, Erf, Tanh, Sigmoid, Relu, LeakyRelu,
                 Silu, Swiglu, Softplus, Gelu, GeluTanh, Equal, NotEqual, Less, LessEqual, And, Or,
                 Dropout, BoxMuller>;

#undef TROUPE_FORMULA
// clang-format on

/// The gradient of operand `Part`, or the value for -1. Returns void where `F` has no such part.
template <class F, int Part, class T, class... Operands>
TROUPE_ANYWHERE auto evaluate(Operands... x) {
  if constexpr (Part == -1) {
    return F::template value<T>(x...);
  } else if constexpr (Part == 0 && requires { F::template grad0<T>(x...); }) {
    return F::template grad0<T>(x...);
  } else if constexpr (Part == 1 && requires { F::template grad1<T>(x...); }) {
    return F::template grad1<T>(x...);
  } else if constexpr (Part == 2 && requires { F::template grad2<T>(x...); }) {
    return F::template grad2<T>(x...);
  }
}
