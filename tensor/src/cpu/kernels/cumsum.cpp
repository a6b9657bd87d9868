// Threads share out whole lines, and each line adds its terms in order.

#include <algorithm>
#include <array>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"

namespace troupe::cpu {
namespace {

/// One line, whose sum stays in a register.
template <class T, class Sum>
void sum_line(T* results, const T* terms, int64_t n, bool reverse) {
  Sum sum{};
  for (int64_t i = 0; i < n; ++i) {
    const int64_t place = reverse ? n - 1 - i : i;
    sum += terms[place];
    results[place] = static_cast<T>(sum);
  }
}

template <class T, class Sum>
void running_sums(const Tensor& out, const Tensor& in, bool reverse) {
  constexpr int64_t strip = 256;  // Neighbouring lines, which advance together.
  const int64_t n = in.size(1);
  const int64_t inner = in.size(2);
  const int64_t strips = (inner + strip - 1) / strip;
  const T* terms = in.data<T>();
  T* results = out.data<T>();
  parallel_for(in.size(0) * strips, n * std::min(inner, strip), [&](int64_t begin, int64_t end) {
    std::array<Sum, strip> sums{};
    for (int64_t item = begin; item < end; ++item) {
      if (inner == 1) {
        sum_line<T, Sum>(results + item * n, terms + item * n, n, reverse);
        continue;
      }
      const int64_t column = item % strips * strip;
      const int64_t width = std::min(strip, inner - column);
      std::fill_n(sums.begin(), width, Sum{});
      for (int64_t i = 0; i < n; ++i) {
        const int64_t first = (item / strips * n + (reverse ? n - 1 - i : i)) * inner + column;
        for (int64_t j = 0; j < width; ++j) {
          sums[j] += terms[first + j];
          results[first + j] = static_cast<T>(sums[j]);
        }
      }
    }
  });
}

}  // namespace

void cumsum(const Tensor& out, const Tensor& in, bool reverse) {
  if (in.dtype() == DType::f32) {
    running_sums<float, double>(out, in, reverse);
  } else if (in.dtype() == DType::f64) {
    running_sums<double, double>(out, in, reverse);
  } else {
    running_sums<int64_t, int64_t>(out, in, reverse);
  }
}

}  // namespace troupe::cpu
