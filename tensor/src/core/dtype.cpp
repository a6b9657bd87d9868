#include "troupe/tensor/dtype.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace troupe {

// The compiler's own half type does the rounding, in hardware where there is any.
#ifdef __aarch64__
using Float16 = __fp16;
#else
__extension__ using Float16 = _Float16;
#endif

Half::Half(float value) : bits(std::bit_cast<uint16_t>(static_cast<Float16>(value))) {}

Half::operator float() const { return static_cast<float>(std::bit_cast<Float16>(bits)); }

BFloat16::BFloat16(float value) {
  const auto wide = std::bit_cast<uint32_t>(value);
  const uint32_t odd = (wide >> 16) & 1;
  // Rounding could carry a NaN's payload away and leave an infinity, so set its quiet bit instead.
  bits = static_cast<uint16_t>(std::isnan(value) ? wide >> 16 | 0x40 : (wide + 0x7FFF + odd) >> 16);
}

BFloat16::operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

DType promote(DType a, DType b) {
  if (is_quantized(a) || is_quantized(b)) {
    throw TypeError("{} holds quantized weights, which must be dequantized first", std::max(a, b));
  }
  const bool two_halves = std::min(a, b) == DType::f16 && std::max(a, b) == DType::bf16;
  return two_halves ? DType::f32 : std::max(a, b);
}

std::string_view to_string(DType dtype) {
  constexpr std::array names{"bool", "u8", "i32", "i64", "f16", "bf16", "f32", "f64", "q8", "q4"};
  return names.at(static_cast<size_t>(dtype));
}

}  // namespace troupe
