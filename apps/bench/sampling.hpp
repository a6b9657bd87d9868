#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <vector>

#include <nlohmann/json.hpp>

namespace troupe::bench {

using Json = nlohmann::ordered_json;

inline double seconds_for(const auto& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Sorted durations in seconds, after a tenth as many untimed calls.
inline std::vector<double> sample(const auto& action, int count) {
  for (int i = 0; i < std::max(1, count / 10); ++i) action();
  std::vector<double> times(count);
  for (double& time : times) time = seconds_for(action);
  std::ranges::sort(times);
  return times;
}

inline double median(const std::vector<double>& sorted) {
  return (sorted[(sorted.size() - 1) / 2] + sorted[sorted.size() / 2]) / 2;
}

inline double rounded(double value, double steps) { return std::round(value * steps) / steps; }

/// In microseconds.
inline Json latency(const std::vector<double>& sorted) {
  return {{"median", rounded(median(sorted) * 1e6, 10)},
          {"p99", rounded(sorted[sorted.size() * 99 / 100] * 1e6, 10)}};
}

}  // namespace troupe::bench
