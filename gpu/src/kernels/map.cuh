#pragma once

#include <vector>

#include "troupe/tensor/backend.hpp"

namespace troupe::gpu {

inline constexpr int max_inputs = 4;
/// For a `MapKernel` whose result is its first input.
inline constexpr int no_formula = -1;

template <class C>
C number_as(const Operand& number) {
  if (number.dtype() != DType::f64) {
    return static_cast<C>(*reinterpret_cast<const int64_t*>(number.raw_data()));
  }
  return static_cast<C>(*reinterpret_cast<const double*>(number.raw_data()));
}

/// Launches a faster kernel if there is one for these operands, and tells whether it did.
bool try_dense_map(MapKernel kernel, const Tensor& out, const std::vector<Operand>& inputs);

}  // namespace troupe::gpu
