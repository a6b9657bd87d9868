#include "troupe/tensor/optim.hpp"

#include <cmath>
#include <optional>
#include <set>

#include "core/capture.hpp"
#include "core/history.hpp"
#include "core/layout.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::optim {

namespace {

/// Null for bf16: weights are seldom bf16, so no back end has optimizer kernels for that type.
FusedKernels* kernels_for_weights(const Tensor& x) {
  return x.dtype() == DType::bf16 ? nullptr : backend(x.device()).fused(x.dtype());
}

/// `grad_rows` is as in `AdamWArgs`.
void apply_adamw(const AdamW& rule, const Update& update, const Tensor& grad_rows) {
  const auto& [lr, beta1, beta2, eps, weight_decay, decay_from_rank] = rule;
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
                  as_rows(mean_square), scalars.to(parameter.options()), grad_rows});
    return;
  }
  const Tensor grad = update.grad * update.grad_scale;
  mean += (1 - beta1) * (grad - mean);
  mean_square += (1 - beta2) * (square(grad) - mean_square);
  parameter *= decay;
  parameter -= step_size * mean / (sqrt(mean_square) * correction + eps);
}

/// Rows that were not looked up still decay and follow their momentum. They share a row of zeros.
void apply_adamw(const AdamW& rule, Update update, const RowGradient& gradient) {
  const Shape& table = update.parameter.shape();
  update.grad = cat({zeros({1, table[1]}), gradient.values});
  apply_adamw(
      rule, update,
      scatter_add(zeros({table[0]}, DType::i64), 0, gradient.rows, arange(1, update.grad.size(0))));
}

/// The AdamW that a group applies to `parameter`, with its present rate, if it applies one.
std::optional<AdamW> adamw_for(const Optimizer::Group& group, const Tensor& parameter) {
  std::optional<AdamW> rule;
  if (const auto* adamw = group.rule.target<AdamW>()) {
    rule.emplace(*adamw).lr = group.lr;
  } else if (const auto* muon = group.rule.target<Muon>();
             muon != nullptr && muon_matrices(parameter) == 0) {
    rule.emplace(muon->adamw).lr = muon->adamw_lr(group.lr);
  }
  return rule;
}

/// The tensor that an optimizer updates for `parameter`. Undefined for the follower of a tie whose
/// leader has an optimizer of its own.
Tensor updated_for(const Tensor& parameter) {
  if (!parameter.is_follower()) return parameter;
  return parameter.history().optimizer.expired() ? parameter.leader() : Tensor();
}

void expect_steppable(const Tensor& parameter) {
  refuse_capture(parameter.device(), "step an optimizer", "step it after the replay");
  using enum autograd::ContextGradient;
  const autograd::ContextGradient state = parameter.history().context_gradient;
  if (state == none || (state == read && autograd::peek_grad(parameter).defined())) return;
  throw Error(
      "step: the gradient of the parameter {} is in an rpc::Context, and not in its grad(); use an "
      "rpc::Optimizer, or set_grad(context.gradient(parameter)), or drop it with zero_grad()",
      parameter.shape());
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

void AdamW::operator()(const Update& update) const { apply_adamw(*this, update, Tensor()); }

void Optimizer::set_lr(double lr) {
  for (Group& group : groups_) group.lr = lr;
}

void Optimizer::add_group(const Tensors& parameters, std::function<void(const Update&)> rule,
                          double lr) {
  if (const auto* muon = rule.target<Muon>()) muon->check();
  std::set<const autograd::History*> taken;
  for (const Group& group : groups_) {
    for (const Tensor& x : group.parameters) {
      if (!x.is_follower()) taken.insert(&x.history());
    }
  }
  for (const Tensor& x : parameters) {
    if (x.is_follower()) continue;
    if (taken.contains(&x.history())) {
      throw InputError("add_group: the parameter {} is in two groups", x.shape());
    }
    x.history().optimizer = identity_;
  }
  groups_.push_back({parameters, std::move(rule), lr, std::vector<State>(parameters.size())});
}

void Optimizer::step(double grad_scale) {
  for (const Group& group : groups_) std::ranges::for_each(group.parameters, expect_steppable);
  const NoGrad no_grad;
  std::set<const autograd::History*> stepped;
  for (Group& group : groups_) {
    const bool keeps_no_gradient = group.rule.target<AdamW>() != nullptr ||
                                   group.rule.target<SGD>() != nullptr ||
                                   group.rule.target<Muon>() != nullptr;
    for (size_t i = 0; i < group.parameters.size(); ++i) {
      const Tensor parameter = updated_for(group.parameters[i]);
      if (!parameter.defined() || !stepped.insert(&parameter.history()).second) continue;
      const std::optional<AdamW> adamw = adamw_for(group, parameter);
      const bool takes_rows = adamw && parameter.rank() == 2 && parameter.stride(1) == 1;
      const auto rows = takes_rows ? row_gradient(parameter) : std::nullopt;
      if (!rows && !autograd::peek_grad(parameter).defined()) continue;
      ++group.states[i].steps;
      if (adamw && rows) {
        apply_adamw(*adamw, {parameter, {}, grad_scale, adamw->lr, &group.states[i]}, *rows);
      } else {
        const Tensor grad = keeps_no_gradient ? autograd::peek_grad(parameter) : parameter.grad();
        group.rule({parameter, grad, grad_scale, group.lr, &group.states[i]});
      }
    }
  }
}

void Optimizer::zero_grad() {
  for (const Group& group : groups_) {
    for (const Tensor& given : group.parameters) {
      if (const Tensor parameter = updated_for(given); parameter.defined()) parameter.set_grad({});
    }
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
  std::set<const autograd::History*> counted;
  for (const Tensor& parameter : parameters) {
    if (!counted.insert(&parameter.history()).second) continue;
    const Tensor& grad = autograd::peek_grad(parameter);
    if (grad.defined()) squares += sum_of_squares(grads.emplace_back(grad)).item();
  }
  const double norm = std::sqrt(squares);
  if (const double factor = clip_factor(norm, max_norm); factor < 1) {
    for (const Tensor& grad : grads) grad *= factor;
  }
  return norm;
}

}  // namespace troupe::optim
