#pragma once

#include "troupe/tensor/backend.hpp"

namespace troupe::gpu {

/// `Backend::matmul` in floating point, with the product times `scale`.
void gemm(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate, double scale = 1);

/// `Backend::project`, if the weight has `x`'s type and the start is laid out like the result.
bool can_project(const ProjectionArgs& args);
void project(const ProjectionArgs& args);

}  // namespace troupe::gpu
