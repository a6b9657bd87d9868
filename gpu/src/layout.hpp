#pragma once

#include <span>

#include "troupe/tensor/tensor.hpp"

namespace troupe::gpu {

/// Drops dimensions of size 1, and joins neighbours that are evenly spaced in every operand. At
/// least one dimension is left. Empty strides count as zeros.
void merge_dimensions(Shape& shape, std::span<Strides> strides);

/// The bytes from a view's first element to the end of its last.
int64_t extent(const Tensor& x);

/// The largest power of two, up to 256, that divides the address of the first element.
uint32_t alignment(const Tensor& x);

}  // namespace troupe::gpu
