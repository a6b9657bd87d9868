#include "troupe/tensor/transformer.hpp"

#include "ops/map.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

/// Turns by the angles, or back by them if `inverse`. It records nothing.
Tensor rotated(const Tensor& x, const Tensor& cosines, const Tensor& sines, bool inverse) {
  FusedKernels* fused = backend(x.device()).fused(x.dtype());
  if (fused != nullptr && x.numel() > 0) {
    Tensor out = empty(x.shape(), x.options());
    fused->rotate_pairs({x.contiguous(), cosines, sines, inverse}, out);
    return out;
  }
  const int64_t half = x.size(3) / 2;
  const Tensor a = x.narrow(3, 0, half);
  const Tensor b = x.narrow(3, half, half);
  const Tensor c = cosines.unsqueeze(1);
  const Tensor s = (inverse ? -sines : sines).unsqueeze(1);
  return cat({a * c - b * s, b * c + a * s}, 3).to(x.dtype());
}

}  // namespace

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  TransformerKernels* kernels = backend(gate.device()).transformer_kernels(gate.dtype());
  if (kernels == nullptr || !autograd::is_recorded({gate, up}) || gate.shape() != up.shape() ||
      gate.dtype() != up.dtype() || gate.numel() == 0) {
    return map<formulas::Swiglu>("swiglu", gate, up);
  }
  const auto backward = [kernels, gate = autograd::Saved(gate), up = autograd::Saved(up)](
                            const Tensor& grad, autograd::Needs) -> autograd::Gradients {
    const Tensor grad_gate = empty_like(grad);
    const Tensor grad_up = empty_like(grad);
    kernels->swiglu_backward(*gate, *up, grad.contiguous(), grad_gate, grad_up);
    return {grad_gate, grad_up};
  };
  return autograd::record("swiglu", {gate, up}, swiglu(gate.detach(), up.detach()), backward);
}

Tensor rotate_pairs(const Tensor& x, const Tensor& cosines, const Tensor& sines) {
  if (x.rank() != 4 || x.size(3) % 2 != 0 || cosines.shape() != Shape{x.size(1), x.size(3) / 2} ||
      sines.shape() != cosines.shape()) {
    throw ShapeError(
        "rotate_pairs: {} is not (batch, time, heads, features) with the cosines {} and the sines "
        "{} "
        "as (time, features / 2)",
        x.shape(), cosines.shape(), sines.shape());
  }
  expect_floating("rotate_pairs", x);
  const auto table = [&](const Tensor& values) {
    expect_same_device("rotate_pairs", x, values);
    return autograd::Saved(values.detach().to(compute_type(x.dtype())).contiguous());
  };
  const autograd::Saved c = table(cosines);
  const autograd::Saved s = table(sines);
  return autograd::record("rotate_pairs", {x}, rotated(x.detach(), *c, *s, false),
                          [c, s](const Tensor& grad, autograd::Needs) -> autograd::Gradients {
                            return {rotated(grad, *c, *s, true)};
                          });
}

}  // namespace troupe
