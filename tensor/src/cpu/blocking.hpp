#pragma once

// Arithmetic for cutting work into pieces that suit the caches.

#include <cstdint>

namespace troupe::cpu {

inline constexpr int64_t cache_line_floats = 16;

constexpr int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }
constexpr int64_t round_up(int64_t size, int64_t piece) { return pieces(size, piece) * piece; }

/// The size of the fewest even pieces of at most about `most`, in whole `grain`s.
constexpr int64_t even_piece(int64_t size, int64_t most, int64_t grain) {
  return round_up(pieces(size, pieces(size, most)), grain);
}

/// A stride for rows of `columns` floats: an odd number of cache lines, so that the rows fall in
/// different cache sets.
constexpr int64_t spread_stride(int64_t columns) {
  return (pieces(columns, cache_line_floats) | 1) * cache_line_floats;
}

/// A product reads f32 rows of this many columns in place, if they are a `spread_stride` apart.
inline constexpr int64_t compact_columns = 128;

}  // namespace troupe::cpu
