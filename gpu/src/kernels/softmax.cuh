#pragma once

#include <cmath>

#include "kernels/elements.cuh"
#include "troupe/tensor/fused.hpp"

namespace troupe::gpu {

/// The normalizer of `width` elements from `first`, for a whole team. It reads them once: each
/// thread rescales its sum whenever it meets a new peak.
template <class T>
__device__ Normalizer team_normalizer(Span<T> x, int64_t first, int64_t width) {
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
  return {highest, logf(team_sum(mass * expf(peak - highest)))};
}

__device__ inline float softmax_weight(float score, Normalizer by) {
  return expf(score - by.peak - by.log_mass);
}

__device__ inline Normalizer load_normalizer(Span<const float> normalizers, int64_t row) {
  return {at(normalizers, 2 * row), at(normalizers, 2 * row + 1)};
}

__device__ inline void store_normalizer(Span<float> normalizers, int64_t row, Normalizer value) {
  at(normalizers, 2 * row) = value.peak;
  at(normalizers, 2 * row + 1) = value.log_mass;
}

}  // namespace troupe::gpu
