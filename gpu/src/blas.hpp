#pragma once

#include "troupe/tensor/tensor.hpp"

namespace troupe::gpu {

/// `Backend::matmul` in floating point, with the product times `scale`.
void gemm(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate, double scale = 1);

}  // namespace troupe::gpu
