#include "troupe/tensor/optim.hpp"

#include <cmath>

#include "capture.hpp"
#include "layout.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::optim {

namespace {

/// Weights are seldom bf16, so no back end has these kernels for it.
FusedKernels* kernels_for_weights(const Tensor& x) {
  return x.dtype() == DType::bf16 ? nullptr : backend(x.device()).fused(x.dtype());
}

}  // namespace

const Tensor& Update::remembered(const std::string& name) const {
  Tensor& tensor = state->tensors[name];
  if (!tensor.defined()) tensor = zeros_like(parameter);
  return tensor;
}

void SGD::operator()(const Update& update) const {
  Tensor step = update.grad * update.grad_scale;
  if (weight_decay != 0) step += weight_decay * update.parameter;
  if (momentum != 0) {
    const Tensor& velocity = update.remembered("velocity");
    velocity *= momentum;
    velocity += step;
    step = nesterov ? step + momentum * velocity : velocity;
  }
  update.parameter -= update.lr * step;
}

void AdamW::operator()(const Update& update) const {
  const Tensor& parameter = update.parameter;
  const Tensor& mean = update.remembered("mean");
  const Tensor& mean_square = update.remembered("mean_square");
  const auto steps = static_cast<double>(update.state->steps);
  const double decay = parameter.rank() >= decay_from_rank ? 1 - update.lr * weight_decay : 1;
  const double step_size = update.lr / (1 - std::pow(beta1, steps));
  const double correction = 1 / std::sqrt(1 - std::pow(beta2, steps));

  FusedKernels* fused = kernels_for_weights(parameter);
  const bool has_rows =
      parameter.is_contiguous() || (parameter.rank() == 2 && parameter.stride(1) == 1);
  if (fused != nullptr && has_rows) {
    const Tensor scalars =
        tensor({update.grad_scale, decay, 1 - beta1, 1 - beta2, step_size, correction, eps});
    begin_write("AdamW", parameter);
    fused->adamw({as_rows(parameter), with_contiguous_rows(as_rows(update.grad)), as_rows(mean),
                  as_rows(mean_square), scalars.to(parameter.options())});
    return;
  }
  const Tensor grad = update.grad * update.grad_scale;
  mean += (1 - beta1) * (grad - mean);
  mean_square += (1 - beta2) * (square(grad) - mean_square);
  parameter *= decay;
  parameter -= step_size * mean / (sqrt(mean_square) * correction + eps);
}

void Optimizer::set_lr(double lr) {
  for (Group& group : groups_) group.lr = lr;
}

void Optimizer::step(double grad_scale) {
  const NoGrad no_grad;
  for (Group& group : groups_) {
    for (size_t i = 0; i < group.parameters.size(); ++i) {
      const Tensor& parameter = group.parameters[i];
      if (!parameter.grad().defined()) continue;
      refuse_capture(parameter.device(), "step an optimizer", "step it after the replay");
      ++group.states[i].steps;
      group.rule({parameter, parameter.grad(), grad_scale, group.lr, &group.states[i]});
    }
  }
}

void Optimizer::zero_grad() {
  for (const Group& group : groups_) {
    for (const Tensor& parameter : group.parameters) parameter.set_grad({});
  }
}

Tensor sum_of_squares(const Tensor& x) {
  FusedKernels* fused = kernels_for_weights(x);
  if (fused == nullptr) return sum(square(x.detach().to(DType::f64)));
  const Tensor rows = with_contiguous_rows(as_rows(x.detach()));
  const Tensor sums = empty({rows.size(0)}, {DType::f64, x.device()});
  fused->sum_of_squares(rows, sums);
  return sum(sums);
}

double clip_factor(double norm, double max_norm) {
  return max_norm > 0 ? std::min(1.0, max_norm / (norm + 1e-6)) : 1;
}

double clip_grad_norm(const Tensors& parameters, double max_norm) {
  const NoGrad no_grad;
  Tensors grads;
  double squares = 0;
  for (const Tensor& parameter : parameters) {
    if (!parameter.grad().defined()) continue;
    squares += sum_of_squares(grads.emplace_back(parameter.grad())).item();
  }
  const double norm = std::sqrt(squares);
  if (const double factor = clip_factor(norm, max_norm); factor < 1) {
    for (const Tensor& grad : grads) grad *= factor;
  }
  return norm;
}

}  // namespace troupe::optim
