#pragma once

// Troupe's own: not part of the compatibility promise.
//
// The elementwise formulas over plain numbers. A back end with a number type of its own includes
// `formulas.inc` again, in a namespace where that type's functions are declared.

#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>

// nvcc compiles the formulas for the GPU too.
#ifdef __CUDACC__
#define TROUPE_ANYWHERE __host__ __device__
#else
#define TROUPE_ANYWHERE
#endif

namespace troupe::formulas {

/// What a formula computes in, and what it returns.
enum class Domain : uint8_t {
  real,      ///< Integers become floating point.
  number,    ///< Integers stay integers.
  predicate  ///< Returns booleans, and has no gradient.
};

template <int Arity, Domain Over>
struct Formula {
  static constexpr int arity = Arity;
  static constexpr Domain domain = Over;
  /// The result's gradient is each operand's gradient too, so no kernel is needed.
  static constexpr bool passes_gradient = false;
};

/// The type of an operand that a gradient does not read. Autograd does not keep such operands.
struct Unused {
  Unused() = default;
  template <class T>
  constexpr Unused(const T& /*operand*/) {}
};

template <class... Fs>
struct List {
  template <class F>
  static constexpr int position = [] {
    static_assert((std::is_same_v<F, Fs> || ...), "add the formula to formulas::All");
    int before = 0;
    static_cast<void>(((!std::is_same_v<F, Fs> && ++before > 0) && ...));
    return before;
  }();
};

using std::abs, std::cos, std::erf, std::exp, std::floor, std::log, std::log1p, std::pow, std::sin,
    std::sqrt, std::tanh;

template <class T>
constexpr T select(bool condition, T then, T otherwise) {
  return condition ? then : otherwise;
}

/// Converts between element types. The 16-bit types, which are classes, go through f32. A
/// floating-point value that is out of an integer type's range first saturates to i64, and then
/// wraps around to that type.
template <class To, class From>
TROUPE_ANYWHERE To cast(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_class_v<From>) {
    return cast<To>(static_cast<float>(x));
  } else if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(x));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    if (x > From{-0x1p63} && x < From{0x1p63}) return static_cast<To>(static_cast<int64_t>(x));
    return static_cast<To>(x > 0 ? INT64_MAX : INT64_MIN);
  } else {
    return static_cast<To>(x);
  }
}

#include "troupe/tensor/formulas.inc"

}  // namespace troupe::formulas
