#pragma once

// The kernels that this plug-in has its own code for. `Backend` and `FusedKernels` say what they
// do. Each launches at once, on the calling thread's current stream, and all tensors are on one
// device.

#include <vector>

#include <driver_types.h>

#include "troupe/tensor/backend.hpp"

namespace troupe::gpu {

void convert(const Tensor& out, const Operand& source);
void map(MapKernel kernel, const Tensor& out, const std::vector<Operand>& inputs);
void reduce(Reduction reduction, const Tensor& out, const Tensor& in);
void cumsum(const Tensor& out, const Tensor& in, bool reverse);
void argsort(const Tensor& order, const Tensor& values, bool descending);
void refuse_any(const Tensor& faults, const char* message);
void integer_matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate);
void dequantize(const Tensor& out, const Tensor& blocks);
void gather(const Tensor& out, const Tensor& source, int dim, const Tensor& index);
void scatter_add(const Tensor& out, int dim, const Tensor& index, const Tensor& source);
void random(const Tensor& out, const RandomDraw& draw, Distribution distribution);

void norm(const NormArgs& args, const Tensor& bias, const Tensor& out);
void norm_backward(const NormArgs& args, const Tensor& grad, const Tensor& grad_x,
                   const Tensor& grad_affine);
void attention(const AttentionArgs& args);
void attention_backward(const AttentionArgs& args, const Tensor& grad,
                        const AttentionInputs& grad_inputs);
void rotate_pairs(const RotationArgs& args, const Tensor& out);
void swiglu_backward(const Tensor& gate, const Tensor& up, const Tensor& grad,
                     const Tensor& grad_gate, const Tensor& grad_up);
void cross_entropy(const CrossEntropyArgs& args, const Tensor& losses);
void cross_entropy_backward(const CrossEntropyArgs& args, const Tensor& grad,
                            const Tensor& grad_logits);
void sort_into_groups(const Tensor& choices, const Groups& groups);
void grouped_product(const GroupedProductArgs& args);
void grouped_outer_product(const Tensor& sums, const Tensor& a, const Tensor& b, const Tensor& ends,
                           bool accumulate);
void adamw(const AdamWArgs& args);
void sum_of_squares(const Tensor& x, const Tensor& out);

/// Copies records from `packed` to the rows of `padded`, with zeros after their ends, or the other
/// way. Both are [batch, heads, time, features], with contiguous features. `records` is i32
/// [3, padded batch]: each record's length, and the row and the time at which it lies in `packed`.
void pad_records(const Tensor& padded, const Tensor& packed, const Tensor& records);
void unpad_records(const Tensor& packed, const Tensor& padded, const Tensor& records);

/// Decides a conditional node of the graph that is being captured, by one boolean element.
void set_condition(cudaGraphConditionalHandle condition, const Tensor& predicate);

}  // namespace troupe::gpu
