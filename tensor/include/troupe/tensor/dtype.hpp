#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "troupe/tensor/error.hpp"

namespace troupe {

/// The type of a tensor's elements. The 16-bit types compute in f32 and round the result. An
/// element of `q8` or `q4` is a whole block of quantized weights; see quantize.hpp.
enum class DType : uint8_t { boolean, u8, i32, i64, f16, bf16, f32, f64, q8, q4 };

constexpr bool is_floating(DType dtype) { return dtype >= DType::f16 && dtype <= DType::f64; }
constexpr bool is_quantized(DType dtype) { return dtype == DType::q8 || dtype == DType::q4; }

/// The weights in one element of a quantized type.
inline constexpr int64_t quantization_block = 32;

/// An IEEE 754 half-precision number. Conversion from `float` rounds to the nearest even.
struct Half {
  uint16_t bits = 0;
  Half() = default;
  explicit Half(float value);
  explicit operator float() const;
};

/// The upper half of a `float`. Conversion from `float` rounds to the nearest even.
struct BFloat16 {
  uint16_t bits = 0;
  BFloat16() = default;
  explicit BFloat16(float value);
  explicit operator float() const;
};

/// Calls `f(T{})` with the C++ type `T` that stores `dtype`.
template <class F>
constexpr decltype(auto) visit(DType dtype, const F& f) {
  // clang-format off
  switch (dtype) {
    case DType::boolean: return f(bool{});
    case DType::u8:      return f(uint8_t{});
    case DType::i32:     return f(int32_t{});
    case DType::i64:     return f(int64_t{});
    case DType::f16:     return f(Half{});
    case DType::bf16:    return f(BFloat16{});
    case DType::f32:     return f(float{});
    case DType::f64:     return f(double{});
    case DType::q8:
    case DType::q4:      throw TypeError("quantized weights must be dequantized first");
  }
  // clang-format on
  throw TypeError("{} is not an element type", static_cast<int>(dtype));
}

/// The `DType` that `T` stores. Any other `T` does not compile.
template <class T>
inline constexpr DType dtype_of = [] {
  auto dtype = DType::boolean;
  while (!visit(dtype, []<class U>(U) { return std::is_same_v<T, U>; })) {
    dtype = static_cast<DType>(static_cast<int>(dtype) + 1);
  }
  return dtype;
}();

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::q8) return sizeof(Half) + quantization_block;
  if (dtype == DType::q4) return sizeof(Half) + quantization_block / 2;
  return visit(dtype, [](auto element) { return int64_t{sizeof element}; });
}

/// The type that holds the values of both, by PyTorch's rules.
DType promote(DType a, DType b);

std::string_view to_string(DType dtype);

/// Formats a type that has a `to_string`.
struct FormatAsString : fmt::formatter<std::string_view> {
  auto format(const auto& value, auto& context) const {
    return fmt::formatter<std::string_view>::format(to_string(value), context);
  }
};

}  // namespace troupe

template <>
struct fmt::formatter<troupe::DType> : troupe::FormatAsString {};
