#include "layout.hpp"

#include <bit>

namespace troupe::gpu {

void merge_dimensions(Shape& shape, std::span<Strides> strides) {
  for (Strides& operand : strides) {
    while (operand.size() < shape.size()) operand.push_back(0);
  }
  const auto drop = [&](int d) {
    shape.erase(d);
    for (Strides& operand : strides) operand.erase(d);
  };
  for (int d = shape.size() - 1; d >= 0; --d) {
    const auto even = [&](const Strides& s) { return s[d] == s[d + 1] * shape[d + 1]; };
    if (shape[d] == 1) {
      drop(d);
    } else if (d + 1 < shape.size() && std::ranges::all_of(strides, even)) {
      shape[d + 1] *= shape[d];
      drop(d);
    }
  }
  if (!shape.empty()) return;
  shape.push_back(1);
  for (Strides& operand : strides) operand.push_back(0);
}

int64_t extent(const Tensor& x) {
  if (x.numel() == 0) return 0;
  int64_t last = 0;
  for (int d = 0; d < x.rank(); ++d) last += (x.shape()[d] - 1) * x.strides()[d];
  return (last + 1) * size_of(x.dtype());
}

uint32_t alignment(const Tensor& x) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(x.raw_data()) | 256U);
}

}  // namespace troupe::gpu
