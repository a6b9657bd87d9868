#pragma once

#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/paged_attention.hpp"

namespace troupe::cpu {

Backend& backend();

/// A tensor that `fill` writes at once, on the calling thread. During a capture, the values are
/// kept where captured kernels cannot overwrite them, and each replay starts from a fresh copy.
Tensor host_filled(const Shape& shape, DType dtype, const std::function<void(const Tensor&)>& fill);

// The kernels behind the CPU back end. They have the contracts of `Backend` and `FusedKernels`, but
// run at once.

void copy(const Tensor& out, const Operand& source);
void map(MapKernel kernel, const Tensor& out, const std::vector<Operand>& inputs);
void random(const Tensor& out, const RandomDraw& draw, Distribution distribution);
void reduce(Reduction reduction, const Tensor& out, const Tensor& in);
void cumsum(const Tensor& out, const Tensor& in, bool reverse);
void argsort(const Tensor& order, const Tensor& values, bool descending);
void refuse_any(const Tensor& faults, const char* message);
void quantize_rows(const Tensor& blocks, const Tensor& weights);
void dequantize_rows(const Tensor& weights, const Tensor& blocks);
void matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate);
void project(const ProjectionArgs& args);
void gather(const Tensor& out, const Tensor& source, int dim, const Tensor& index);
void scatter_add(const Tensor& out, int dim, const Tensor& index, const Tensor& source);
void fft(const Tensor& signal, const Tensor& spectrum, bool inverse);

// These take f32.

void norm(const NormArgs& args, const Tensor& bias, const Tensor& out);
void norm_backward(const NormArgs& args, const Tensor& grad, const Tensor& grad_x,
                   const Tensor& grad_affine);
void attention(const AttentionArgs& args);
void attention_backward(const AttentionArgs& args, const Tensor& grad,
                        const AttentionInputs& grad_inputs);
/// The inputs and `out` are contiguous, and [time, heads, features].
void paged_attention(const AttentionInputs& inputs, const PagedCache& cache,
                     const std::vector<PagedSequence>& sequences,
                     const PagedAttentionOptions& options, const Tensor& out);
void rotate_pairs(const RotationArgs& args, const Tensor& out);
void cross_entropy(const CrossEntropyArgs& args, const Tensor& losses);
void cross_entropy_backward(const CrossEntropyArgs& args, const Tensor& grad,
                            const Tensor& grad_logits);
void convolution(const ConvolutionArgs& args);
void batch_norm(const BatchNormArgs& args, const Tensor& shift, const Tensor& out);
void batch_norm_backward(const BatchNormArgs& args, const Tensor& grad, const Tensor& grad_x,
                         const Tensor& grad_affine);
void max_pool(const Tensor& images, const Window& window, const Tensor& out, const Tensor& pixels);
void sort_into_groups(const Tensor& choices, const Groups& groups);
void grouped_product(const GroupedProductArgs& args);
void grouped_outer_product(const Tensor& sums, const Tensor& a, const Tensor& b, const Tensor& ends,
                           bool accumulate);
void causal_filter(const CausalFilterArgs& args, const Tensor& out);
void delta_rule(const DeltaRuleArgs& args, const Tensor& out);
void delta_rule_backward(const DeltaRuleArgs& args, const Tensor& grad,
                         const DeltaRuleInputs& grads);
void adamw(const AdamWArgs& args);
void sum_of_squares(const Tensor& x, const Tensor& out);

}  // namespace troupe::cpu
