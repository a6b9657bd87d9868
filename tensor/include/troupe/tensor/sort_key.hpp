#pragma once

// Troupe's own: not part of the compatibility promise.
//
// The order in which every back end sorts: by these keys, and then by position.

#include <bit>
#include <cstdint>
#include <type_traits>

namespace troupe {

/// An integer that rises with `value`, or falls if `descending`. All NaNs share the key above
/// infinity's, and both zeros share one key.
template <class T>
constexpr uint64_t sort_key(T value, bool descending) {
  constexpr uint64_t sign = uint64_t{1} << 63;
  uint64_t key = 0;
  if constexpr (std::is_integral_v<T>) {
    key = static_cast<uint64_t>(value) ^ sign;
  } else {
    constexpr uint64_t infinity = uint64_t{0x7FF} << 52;
    const auto bits = std::bit_cast<uint64_t>(static_cast<double>(value));
    const uint64_t magnitude = bits & ~sign;
    key = bits == magnitude ? sign + magnitude : sign - magnitude;
    if (magnitude > infinity) key = UINT64_MAX;
  }
  return descending ? ~key : key;
}

}  // namespace troupe
