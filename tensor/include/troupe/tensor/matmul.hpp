#pragma once

#include <string>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// [..., m, k] x [..., k, n]. Leading dimensions broadcast, and vectors work as in PyTorch.
Tensor matmul(const Tensor& a, const Tensor& b);

/// x [..., in] times the transpose of weight [out, in], plus bias [out] if it is defined.
///
/// With `x` in f32, a weight that needs no gradient may be f16, bf16 or quantized. The
/// result has the bits that the weight would give in f32, and the CPU makes no copy of it.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// start + linear(x, weight), in one pass over the result. `start` has the result's shape.
Tensor add_linear(const Tensor& start, const Tensor& x, const Tensor& weight);

/// `linear` with the weight stored as [in, out], as GPT-2 stores it.
Tensor affine(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// Sums of products in Einstein's notation, such as `einsum("bij,bjk->bik", {a, b})`. A letter that
/// is repeated within an operand takes its diagonal, "..." stands for any other dimensions, and
/// sizes of 1 broadcast. Without "->", the output has the letters that appear once, in alphabetical
/// order. Operands are multiplied two at a time, starting with the pair whose product saves most
/// memory. An equation that is malformed is an `InputError`.
Tensor einsum(const std::string& equation, const Tensors& operands);

}  // namespace troupe
