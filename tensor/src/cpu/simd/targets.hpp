#pragma once

// Which instruction sets Highway compiles for. Include this before any of Highway's headers.
//
// What is left on x86 is AVX-512, AVX2 and plain code. Vectors of unknown size, as in Arm's SVE,
// cannot be members of `Lanes`.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
