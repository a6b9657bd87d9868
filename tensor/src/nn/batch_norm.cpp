// Batch normalization, as functions and as the layer that keeps running statistics.

#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;
using autograd::record;

/// `x` in its compute type, as [batch, channels, positions].
Tensor by_channel(const Tensor& x) {
  expect_floating("batch_norm", x);
  if (x.rank() < 2) throw ShapeError("batch_norm: {} is not [batch, channels, ...]", x.shape());
  const int64_t positions = x.shape().slice(2, x.rank()).product();
  return x.to(compute_type(x.dtype())).reshape({x.size(0), x.size(1), positions});
}

/// `vector` as [channels, 1] in `x`'s compute type, or `otherwise` throughout if it is undefined.
Tensor per_channel(const Tensor& x, const Tensor& vector, double otherwise) {
  const TensorOptions compute{compute_type(x.dtype()), x.device()};
  if (!vector.defined()) return full({x.size(1), 1}, otherwise, compute);
  if (vector.shape() != Shape{x.size(1)}) {
    throw ShapeError("batch_norm: a weight, bias or statistic {} does not fit the channels of {}",
                     vector.shape(), x.shape());
  }
  product_type("batch_norm", {x, vector});  // Only to check that they may be mixed.
  return vector.to(compute).unsqueeze(1);
}

/// To [channels, 1].
Tensor channel_sums(const Tensor& x) { return sum(x, {0, 2}).unsqueeze(1); }

struct NormalizedBatch {
  Tensor y;
  int64_t count = 0;      // Values per channel.
  Tensor mean, variance;  // [channels, 1]; the variance is the biased one.
};

/// `values` is `by_channel(x)`, without history.
NormalizedBatch normalize_fused(ImageKernels* kernels, const Tensor& x, const Tensor& values,
                                const Tensor& gain, const Tensor& shift, double eps) {
  const BatchNormArgs args{values.contiguous(), gain.detach().contiguous(), empty_like(gain),
                           empty_like(gain), eps};
  const Tensor y = empty_like(values);
  kernels->batch_norm(args, shift.detach().contiguous(), y);

  const auto backward = [kernels, args, values = autograd::Saved(args.x),
                         gain = autograd::Saved(args.gain)](const Tensor& grad,
                                                            Needs) -> Gradients {
    const Tensor grad_x = empty_like(*values);
    const Tensor grad_affine = empty({2, gain->size(0), 1}, gain->options());
    kernels->batch_norm_backward(args, by_channel(grad).contiguous(), grad_x, grad_affine);
    return {grad_x.view(grad.shape()), grad_affine[0], grad_affine[1]};
  };
  return {record("batch_norm", {x, gain, shift}, y.view(x.shape()).to(x.dtype()), backward),
          values.size(0) * values.size(2), args.mean, args.variance};
}

NormalizedBatch normalize_batch(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                double eps) {
  const Tensor values = by_channel(x.detach());
  const int64_t count = values.size(0) * values.size(2);
  if (count < 2) {
    throw ShapeError(
        "batch_norm: {} has fewer than 2 values per channel; use a larger batch, or fewer "
        "microbatches",
        x.shape());
  }
  const Tensor gain = per_channel(x, weight, 1);
  const Tensor shift = per_channel(x, bias, 0);
  // The kernel takes a plane at a time, which does not pay for a few positions.
  if (ImageKernels* kernels = backend(x.device()).image_kernels(values.dtype());
      kernels != nullptr && values.size(2) >= 16) {
    return normalize_fused(kernels, x, values, gain, shift, eps);
  }

  const Tensor centre = channel_sums(values) / count;
  const Tensor centred = values - centre;
  const Tensor variance = channel_sums(square(centred)) / count;
  const Tensor inverse = rsqrt(variance + eps);
  const Tensor scale = gain.detach() * inverse;
  const Tensor y = centred * scale;
  y += shift.detach();

  const auto backward = [=](const Tensor& grad, Needs needs) {
    const Tensor g = by_channel(grad);
    const Tensor grad_shift = channel_sums(g);
    const Tensor grad_gain = channel_sums(g * centred) * inverse;
    Gradients gradients{Tensor(), grad_gain, grad_shift};
    if (needs[0]) {
      // Subtracts the parts of the gradient that would only shift the mean or the variance, which
      // normalization cancels.
      const Tensor grad_x = g - grad_shift / count;
      grad_x -= centred * (grad_gain * inverse / count);
      gradients[0] = (grad_x *= scale).view(grad.shape());
    }
    return gradients;
  };
  return {record("batch_norm", {x, gain, shift}, y.view(x.shape()).to(x.dtype()), backward), count,
          centre, variance};
}

}  // namespace

Tensor batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  return normalize_batch(x, weight, bias, eps).y;
}

Tensor batch_norm_with(const Tensor& x, const Tensor& mean, const Tensor& variance,
                       const Tensor& weight, const Tensor& bias, double eps) {
  const Tensor values = by_channel(x);
  const Tensor scale = per_channel(x, weight, 1) * rsqrt(per_channel(x, variance, 1) + eps);
  const Tensor y = (values - per_channel(x, mean, 0)) * scale + per_channel(x, bias, 0);
  return y.view(x.shape()).to(x.dtype());
}

namespace nn {

BatchNorm::BatchNorm(int64_t channels, double eps, double momentum)
    : weight(add_parameter("weight", {channels}, init::constant(1))),
      bias(add_parameter("bias", {channels}, init::constant(0))),
      running_mean(add_buffer("running_mean", zeros({channels}))),
      running_var(add_buffer("running_var", ones({channels}))),
      num_batches_tracked(add_buffer("num_batches_tracked", zeros({}, DType::i64))),
      eps_(eps),
      momentum_(momentum) {}

Tensor BatchNorm::forward(const Tensor& x) {
  if (!is_training()) return batch_norm_with(x, running_mean, running_var, weight, bias, eps_);
  const NormalizedBatch batch = normalize_batch(x, weight, bias, eps_);
  const Tensor counts = full(batch.mean.shape(), batch.count, {DType::f64, x.device()});
  observe(cat({counts, batch.mean, batch.variance}, 1));  // f64 [channels, 3]
  return batch.y;
}

// The whole batch's variance is the variance within the microbatches plus the variance between
// their means.
void BatchNorm::update_buffers(const Tensors& reports) {
  const Tensors columns = unbind(stack(reports), 2);  // [microbatches, channels] each
  const Tensor& counts = columns[0];
  const Tensor& means = columns[1];
  const Tensor& variances = columns[2];
  const Tensor count = sum(counts, 0);
  const Tensor centre = sum(counts * means, 0) / count;
  const Tensor unbiased = sum(counts * (variances + square(means - centre)), 0) / (count - 1);

  running_mean.copy_((1 - momentum_) * running_mean.to(DType::f64) + momentum_ * centre);
  running_var.copy_((1 - momentum_) * running_var.to(DType::f64) + momentum_ * unbiased);
  num_batches_tracked += 1;
}

}  // namespace nn
}  // namespace troupe
