#pragma once

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// [..., m, k] x [..., k, n]. Leading dimensions broadcast, and vectors work as in PyTorch.
Tensor matmul(const Tensor& a, const Tensor& b);

/// x [..., in] times the transpose of weight [out, in], plus bias [out] if it is defined.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// `linear` with the weight stored as [in, out], as GPT-2 stores it.
Tensor affine(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace troupe
