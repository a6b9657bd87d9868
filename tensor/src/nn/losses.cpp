#include "troupe/tensor/losses.hpp"

#include <cmath>

#include "core/layout.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;
using autograd::Saved;

Tensor reduced(const Tensor& losses, Reduce reduce) {
  if (reduce == Reduce::none) return losses;
  return reduce == Reduce::sum ? sum(losses) : mean(losses);
}

Tensor reduced(const Tensor& losses, const Tensor& targets, Reduce reduce) {
  if (reduce != Reduce::mean) return reduced(losses, reduce);
  const Tensor total = sum(losses.to(compute_type(losses.dtype())));  // In f16 it could overflow.
  return (total / sum(targets != ignore_index)).to(losses.dtype());
}

Tensor checked_targets(std::string_view name, const Tensor& scores, const Tensor& targets) {
  if (scores.rank() == 0 || scores.shape().slice(0, scores.rank() - 1) != targets.shape()) {
    throw ShapeError("{}: the targets {} do not fit {}, whose last dimension is the classes", name,
                     targets.shape(), scores.shape());
  }
  expect_floating(name, scores);
  expect_same_device(name, scores, targets);
  return as_index(name, targets);
}

/// Refuses to broadcast, which in a loss is nearly always a silent mistake.
void check_pair(std::string_view name, const Tensor& x, const Tensor& target) {
  expect_floating(name, x);
  if (x.shape() != target.shape()) {
    throw ShapeError("{}: {} and the target {} differ", name, x.shape(), target.shape());
  }
}

/// The loss against evenly spread targets is the plain loss, plus the target's logit less the mean
/// logit. So the fused kernel still does the softmax.
Tensor smoothed_losses(const Tensor& logits, const Tensor& classes, double smoothing) {
  const Tensor plain = cross_entropy(logits, classes, Reduce::none);
  const Tensor counted = classes != ignore_index;
  const Tensor own = gather(logits, -1, where(counted, classes, 0).unsqueeze(-1)).squeeze(-1);
  return plain + where(counted, smoothing * (own - mean(logits, -1)), 0);
}

}  // namespace

Tensor nll_loss(const Tensor& log_probabilities, const Tensor& targets, Reduce reduce) {
  const Tensor classes = checked_targets("nll_loss", log_probabilities, targets);
  const Tensor counted = classes != ignore_index;
  const Tensor picked = gather(log_probabilities, -1, where(counted, classes, 0).unsqueeze(-1));
  return reduced(where(counted, -picked.squeeze(-1), 0), classes, reduce);
}

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, Reduce reduce,
                     double label_smoothing) {
  const Tensor classes = checked_targets("cross_entropy", logits, targets);
  if (std::isnan(label_smoothing) || label_smoothing < 0 || label_smoothing > 1) {
    throw InputError("cross_entropy: label_smoothing is {}; use a share from 0 to 1",
                     label_smoothing);
  }
  FusedKernels* fused = backend(logits.device()).fused(logits.dtype());
  const TensorOptions wide{compute_type(logits.dtype()), logits.device()};
  const DType result = current_precision() == Precision::bf16 ? wide.dtype : logits.dtype();
  if (label_smoothing > 0) {
    return reduced(smoothed_losses(logits.to(wide), classes, label_smoothing), classes, reduce)
        .to(result);
  }
  if (fused == nullptr) return nll_loss(log_softmax(logits.to(wide)), classes, reduce).to(result);

  const Tensor rows = as_rows(logits.detach().contiguous());
  const Tensor flat = classes.contiguous().flatten();
  const Tensor normalizers = empty({flat.numel(), 2}, wide);
  const Tensor losses = empty(classes.shape(), wide);
  fused->cross_entropy({rows, flat, normalizers, ignore_index}, losses.flatten());

  const auto backward = [=, shape = logits.shape(), rows = Saved(rows), flat = Saved(flat)](
                            const Tensor& grad, Needs) -> Gradients {
    const Tensor grad_logits = empty(shape, rows->options());
    fused->cross_entropy_backward({*rows, *flat, normalizers, ignore_index},
                                  grad.contiguous().flatten(), as_rows(grad_logits));
    return {grad_logits};
  };
  return reduced(autograd::record("cross_entropy", {logits}, losses, backward), classes, reduce)
      .to(result);
}

Tensor mse_loss(const Tensor& x, const Tensor& target, Reduce reduce) {
  check_pair("mse_loss", x, target);
  return reduced(square(x - target), reduce);
}

Tensor l1_loss(const Tensor& x, const Tensor& target, Reduce reduce) {
  check_pair("l1_loss", x, target);
  return reduced(abs(x - target), reduce);
}

Tensor huber_loss(const Tensor& x, const Tensor& target, Reduce reduce, double delta) {
  check_pair("huber_loss", x, target);
  if (!(delta > 0)) throw InputError("huber_loss: delta is {}, but must be positive", delta);
  const Tensor distance = abs(x - target);
  return reduced(where(distance < delta, 0.5 * square(distance), delta * (distance - delta / 2)),
                 reduce);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, Reduce reduce) {
  check_pair("binary_cross_entropy_with_logits", logits, target);
  return reduced((1 - target) * softplus(logits) + target * softplus(-logits), reduce);
}

}  // namespace troupe
