#pragma once

// Troupe's own: not part of the compatibility promise.
//
// The random numbers that every back end must produce: Philox-4x32-10, from Salmon, Moraes, Dror
// and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
//
// Uniform number i of a draw is word i % 4 of philox(key, call, i / 4). Normal number i is the
// `BoxMuller` formula of uniform numbers 2i and 2i + 1.

#include <array>
#include <cstdint>

namespace troupe {

constexpr std::array<uint32_t, 4> philox(uint64_t key, uint64_t call, uint64_t block) {
  constexpr auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  constexpr auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
  std::array words{low(block), high(block), low(call), high(call)};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t a = uint64_t{0xD2511F53} * words[0];
    const uint64_t b = uint64_t{0xCD9E8D57} * words[2];
    words = {high(b) ^ words[1] ^ (low(key) + round * 0x9E3779B9), low(b),
             high(a) ^ words[3] ^ (high(key) + round * 0xBB67AE85), low(a)};
  }
  return words;
}

/// The top 24 bits as a number in [0, 1), which a `float` holds exactly.
constexpr float to_uniform(uint32_t word) {
  return static_cast<float>(static_cast<int32_t>(word >> 8)) * 0x1p-24F;
}

}  // namespace troupe
