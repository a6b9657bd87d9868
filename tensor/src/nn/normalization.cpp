#include "troupe/tensor/normalization.hpp"

#include "core/layout.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;
using autograd::record;
using autograd::Saved;

/// `x` less its largest value along `dim`, in its compute type and without history.
Tensor shifted(std::string_view name, const Tensor& x, int dim) {
  expect_floating(name, x);
  const Tensor wide = x.detach().to(compute_type(x.dtype()));
  return x.size(wrap_dim(name, dim, x.rank())) == 0 ? wide : wide - max(wide, dim, true);
}

Tensor composed_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, bool centred,
                     double eps) {
  Tensor y = x.to(compute_type(x.dtype()));
  if (centred) y = y - mean(y, -1, true);
  return (y * rsqrt(mean(square(y), -1, true) + eps) * weight + bias).to(x.dtype());
}

Tensor normalize(std::string_view name, const Tensor& x, Tensor weight, Tensor bias, bool centred,
                 double eps, NormUse use) {
  expect_floating(name, x);
  const int64_t width = x.size(wrap_dim(name, -1, x.rank()));
  if (!weight.defined()) weight = ones({width}, x.options());
  // See `TransformerKernels` for what such a device's norm may leave out or round.
  const bool has_options =
      x.numel() > 0 && backend(x.device()).transformer_kernels(x.dtype()) != nullptr;
  if (!bias.defined() && !has_options) bias = zeros({width}, x.options());
  for (const Tensor& vector : {weight, bias}) {
    if (vector.defined() && vector.shape() != Shape{width}) {
      throw ShapeError("{}: a weight or bias {} does not fit {}", name, vector.shape(), x.shape());
    }
  }
  product_type(name, {x, weight, bias});  // Only to check that they may be mixed.
  FusedKernels* fused = backend(x.device()).fused(x.dtype());
  if (fused == nullptr || x.numel() == 0) return composed_norm(x, weight, bias, centred, eps);

  const Tensor rows = as_rows(x.detach().contiguous());
  const TensorOptions wide{compute_type(x.dtype()), x.device()};
  const Tensor gain = weight.detach().to(wide).contiguous();
  const Tensor statistics = empty({rows.size(0), 2}, wide);
  const bool rounds =
      has_options && use == NormUse::products && current_precision() == Precision::bf16;
  const Tensor out = empty(x.shape(), {rounds ? DType::bf16 : x.dtype(), x.device()});
  fused->norm({rows, gain, statistics, centred, eps},
              bias.defined() ? bias.detach().to(wide).contiguous() : bias, as_rows(out));

  return record(
      name, {x, weight, bias}, out,
      [=, rows = Saved(rows), gain = Saved(gain)](const Tensor& grad, Needs needs) -> Gradients {
        const Tensor grad_x = empty(grad.shape(), rows->options());
        const Tensor grad_affine =
            needs[1] || needs[2] || !has_options ? empty({2, width}, wide) : Tensor();
        fused->norm_backward({*rows, *gain, statistics, centred, eps}, as_rows(grad.contiguous()),
                             as_rows(grad_x), grad_affine);
        if (!grad_affine.defined()) return {grad_x, {}, {}};
        return {grad_x, grad_affine[0], grad_affine[1]};
      });
}

}  // namespace

Tensor softmax(const Tensor& x, int dim) {
  const Tensor weights = exp(shifted("softmax", x, dim));
  const Tensor y = (weights /= sum(weights, dim, true)).to(x.dtype());
  return record("softmax", {x}, y, [dim, y = Saved(y)](const Tensor& grad, Needs) -> Gradients {
    return {*y * (grad - sum(grad * *y, dim, true))};
  });
}

Tensor log_softmax(const Tensor& x, int dim) {
  const Tensor scores = shifted("log_softmax", x, dim);
  const Tensor y = (scores - log(sum(exp(scores), dim, true))).to(x.dtype());
  return record("log_softmax", {x}, y, [dim, y = Saved(y)](const Tensor& grad, Needs) -> Gradients {
    return {grad - exp(*y) * sum(grad, dim, true)};
  });
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps,
                  NormUse use) {
  return normalize("layer_norm", x, weight, bias, true, eps, use);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps, NormUse use) {
  return normalize("rms_norm", x, weight, {}, false, eps, use);
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                  double eps) {
  expect_floating("group_norm", x);
  if (x.rank() < 2 || groups < 1 || x.size(1) % groups != 0) {
    throw ShapeError(
        "group_norm: {} groups do not fit {}; give (batch, channels, ...), and a count that "
        "divides the channels",
        groups, x.shape());
  }
  for (const Tensor& vector : {weight, bias}) {
    if (vector.defined() && vector.shape() != Shape{x.size(1)}) {
      throw ShapeError(
          "group_norm: a weight or bias {} does not fit {}; give one number per channel",
          vector.shape(), x.shape());
    }
  }
  product_type("group_norm", {x, weight, bias});  // Only to check that they may be mixed.
  const Shape planes{x.size(0), x.size(1), x.shape().slice(2, x.rank()).product()};
  const Tensor wide = x.to(compute_type(x.dtype()));
  const Tensor rows = wide.reshape({planes[0] * groups, planes[1] / groups * planes[2]});
  Tensor y = layer_norm(rows, {}, {}, eps).view(planes);
  if (weight.defined()) y = y * weight.unsqueeze(1);
  if (bias.defined()) y = y + bias.unsqueeze(1);
  return y.view(x.shape()).to(x.dtype());
}

}  // namespace troupe
