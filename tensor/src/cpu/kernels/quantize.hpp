#pragma once

#include "troupe/tensor/tensor.hpp"

namespace troupe::cpu {

// Both take matrices, and run at once. The outputs are contiguous.

void quantize_rows(const Tensor& blocks, const Tensor& weights);
void dequantize_rows(const Tensor& weights, const Tensor& blocks);

}  // namespace troupe::cpu
