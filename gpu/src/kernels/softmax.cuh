#pragma once

#include <cmath>

#include "kernels/elements.cuh"

namespace troupe::gpu {

/// log(sum(exp(x))) over `width` elements from `first`, for a whole team. It reads them once: each
/// thread rescales its sum whenever it meets a new peak.
template <class T>
__device__ float team_log_sum_exp(Span<T> x, int64_t first, int64_t width) {
  constexpr float lowest = -0x1.FFFFFEp127F;  // Finite, so that -infinity less the peak is not NaN.
  float peak = lowest;
  float mass = 0;
  each_pack(width, [&](int64_t j, int64_t left) {
    const auto values = load(x, {first + j, left}, -INFINITY);
    float higher = peak;
    for (const float value : values) higher = fmaxf(higher, value);
    mass *= expf(peak - higher);
    for (const float value : values) mass += expf(value - higher);
    peak = higher;
  });
  const float highest = team_reduce(peak, [](float a, float b) { return fmaxf(a, b); });
  return highest + logf(team_sum(mass * expf(peak - highest)));
}

}  // namespace troupe::gpu
