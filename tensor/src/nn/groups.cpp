#include "troupe/tensor/groups.hpp"

#include "core/layout.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/quantize.hpp"

namespace troupe {
namespace {

using autograd::Gradient;
using autograd::Gradients;
using autograd::Needs;
using autograd::Saved;

FusedKernels& group_kernels(const Tensor& x) { return *backend(x.device()).fused(DType::f32); }

/// [groups * rows, columns] as [groups, rows, columns].
Tensor by_group(const Tensor& weights, const Tensor& ends) {
  return weights.view({ends.numel(), -1, weights.size(1)});
}

/// `x` as the kernels take it: in f32, with the values that it has in `type`.
Tensor group_rows(const Tensor& x, DType type) {
  return x.detach().to(type).to(DType::f32).contiguous();
}

/// start + rows weights, or by the weights' transposes, in f32.
Tensor project_groups(const Tensor& rows, const Tensor& weights, bool transposed,
                      const Tensor& ends, DType type, const Tensor& start = {}) {
  // Only the CPU reads a weight as it is stored.
  const Tensor stored = rows.device().is_cpu() ? weights.detach() : weight_as(weights, DType::f32);
  const Tensor matrices = by_group(with_contiguous_rows(stored), ends);
  const int64_t inputs = matrices.size(2) * (is_quantized(stored.dtype()) ? quantization_block : 1);
  const Tensor out = empty({rows.size(0), transposed ? matrices.size(1) : inputs}, rows.options());
  group_kernels(rows).grouped_product({.out = out,
                                       .rows = rows,
                                       .weights = matrices,
                                       .transposed = transposed,
                                       .ends = ends,
                                       .start = start.defined() ? group_rows(start, type) : start,
                                       .rounded = type == DType::bf16});
  return out;
}

/// Multiplies every row by every weight, and keeps what belongs together.
Tensor composed_grouped_linear(const Tensor& x, const Tensor& weights, const Tensor& ends) {
  const Tensor group = sum(arange(x.size(0), x.device()).unsqueeze(1) >= ends, 1, true);
  const Tensor is_own = (group == arange(ends.numel(), x.device())).unsqueeze(2);
  const Shape shape{x.size(0), ends.numel(), weights.size(0) / ends.numel()};
  return sum(where(is_own, linear(x, weights).view(shape), 0), 1);
}

}  // namespace

Tensor top_k_indices(const Tensor& x, int64_t k) {
  expect_floating("top_k_indices", x);
  if (x.rank() == 0 || k < 1 || k > x.size(-1)) {
    throw ShapeError("top_k_indices: cannot take {} from the last dimension of {}", k, x.shape());
  }
  return topk(x.detach(), k).indices;
}

Groups sort_into_groups(const Tensor& choices, int64_t groups) {
  if (choices.rank() != 2 || groups < 1) {
    throw ShapeError("sort_into_groups: {} is not (choosers, k), or {} groups are too few",
                     choices.shape(), groups);
  }
  const Tensor keys = as_index("sort_into_groups", choices).contiguous();
  const Groups sorted{zeros({keys.numel()}, keys.options()), zeros({keys.numel()}, keys.options()),
                      zeros({groups}, keys.options())};
  group_kernels(keys).sort_into_groups(keys, sorted);
  return sorted;
}

Tensor grouped_linear(const Tensor& x, const Tensor& weights, const Groups& groups,
                      const Tensor& start) {
  const Tensor ends = as_index("grouped_linear", groups.ends).contiguous();
  const int64_t block = is_quantized(weights.dtype()) ? quantization_block : 1;
  if (x.rank() != 2 || weights.rank() != 2 || x.size(1) != weights.size(1) * block ||
      ends.numel() == 0 || weights.size(0) % ends.numel() != 0 ||
      x.size(0) != groups.choices.numel()) {
    throw ShapeError("grouped_linear: {} and the weights {} do not fit {} rows in {} groups",
                     x.shape(), weights.shape(), groups.choices.numel(), ends.numel());
  }
  if (start.defined() && start.shape() != Shape{x.size(0), weights.size(0) / ends.numel()}) {
    throw ShapeError("grouped_linear: the start {} is not the product's shape", start.shape());
  }
  expect_same_device("grouped_linear", x, weights);
  expect_same_device("grouped_linear", x, ends);
  const bool is_narrow = !weights.requires_grad() && (block > 1 || weights.dtype() == DType::f16 ||
                                                      weights.dtype() == DType::bf16);
  const DType type = product_type("grouped_linear", {x, is_narrow ? Tensor() : weights, start});
  if (backend(x.device()).fused(type) == nullptr || x.numel() == 0 || weights.numel() == 0) {
    const Tensor product = composed_grouped_linear(x, weights, ends);
    return start.defined() ? start + product : product;
  }

  const Tensor rows = group_rows(x, type);
  const auto backward = [type, ends = Saved(ends), w = Saved(weights),
                         rows = Saved(weights.requires_grad() ? rows : Tensor())](
                            const Tensor& grad, Needs needs) {
    const Tensor g = group_rows(grad, type);
    Gradients gradients(3);
    if (needs[0]) gradients[0] = project_groups(g, *w, false, *ends, type);
    if (needs[1]) {
      gradients[1] = Gradient([=](const Tensor& sum, bool accumulate) {
        const bool is_direct = sum.dtype() == DType::f32 && sum.stride(1) == 1;
        const Tensor sums = is_direct ? sum : empty(sum.shape(), g.options());
        group_kernels(g).grouped_outer_product(by_group(sums, *ends), g, *rows, *ends,
                                               accumulate && is_direct);
        if (!is_direct) Gradient(sums).write(sum, accumulate);
      });
    }
    if (needs[2]) gradients[2] = grad;
    return gradients;
  };
  return autograd::record("grouped_linear", {x, weights, start},
                          project_groups(rows, weights, true, ends, type, start).to(type),
                          backward);
}

}  // namespace troupe
