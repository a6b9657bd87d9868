// Muon: momentum, whose matrix is made nearly orthogonal before it is applied.

#include <algorithm>
#include <cmath>

#include "core/history.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::optim {
namespace {

/// The products of two stacks of bf16 matrices, not yet rounded.
Tensor wide_products(const Tensor& a, const Tensor& b) {
  Tensor out = empty({a.size(0), a.size(1), b.size(2)}, {DType::f32, a.device()});
  backend(a.device()).matmul(out, a, b, false);
  return out;
}

/// Newton-Schulz iterations on each matrix of a stack, which move its singular values towards 1.
/// They round to bf16 wherever PyTorch's do.
Tensor orthogonalized(const Muon& rule, const Tensor& matrices) {
  constexpr DType narrow = DType::bf16;
  constexpr DType wide = DType::f32;
  const bool is_tall = matrices.size(1) > matrices.size(2);  // The Gram matrix is the smaller one.
  Tensor x = (is_tall ? matrices.transpose() : matrices).to(narrow).contiguous();
  x = x / maximum(norm(x, {1, 2}, true), rule.eps);
  const auto [a, b, c] = rule.ns_coefficients;
  for (int step = 0; step < rule.ns_steps; ++step) {
    const Tensor gram = wide_products(x, x.transpose()).to(narrow);
    const Tensor polynomial = (b * gram.to(wide) + c * wide_products(gram, gram)).to(narrow);
    x = (a * x.to(wide) + wide_products(polynomial, x)).to(narrow);
  }
  return is_tall ? x.transpose() : x;
}

double rate_factor(Muon::AdjustLr adjust, double rows, double columns) {
  if (adjust == Muon::AdjustLr::match_rms_adamw) return 0.2 * std::sqrt(std::max(rows, columns));
  const double ratio = rows / columns;
  return std::sqrt(adjust == Muon::AdjustLr::original ? std::max(ratio, 1.0) : ratio);
}

}  // namespace

int64_t muon_matrices(const Tensor& parameter) {
  return parameter.rank() == 2 ? parameter.history().muon_matrices : 0;
}

void set_muon_matrices(const Tensor& parameter, int64_t count) {
  if (count < 0 || (count > 0 && (parameter.rank() != 2 || parameter.size(0) % count != 0))) {
    throw ShapeError(
        "set_muon_matrices: {} is no stack of {} matrices; give a count that divides a matrix's "
        "rows, or 0 for AdamW",
        parameter.shape(), count);
  }
  parameter.history().muon_matrices = count;
}

void Muon::check() const {
  const auto expect = [](bool holds, const char* setting, double value, const char* remedy) {
    if (!holds) throw InputError("Muon: {} is {}; use {}", setting, value, remedy);
  };
  expect(lr >= 0, "lr", lr, "0 or more");
  expect(weight_decay >= 0, "weight_decay", weight_decay, "0 or more");
  expect(momentum >= 0 && momentum < 1, "momentum", momentum, "at least 0 and less than 1");
  expect(eps > 0, "eps", eps, "a small positive number");
  expect(ns_steps >= 0 && ns_steps < 100, "ns_steps", ns_steps, "from 0 to 99");
}

double Muon::adamw_lr(double present_lr) const {
  if (lr == adamw.lr) return present_lr;
  return lr == 0 ? adamw.lr : adamw.lr * (present_lr / lr);
}

void Muon::operator()(const Update& update) const {
  check();
  const Tensor& parameter = update.parameter;
  const int64_t count = muon_matrices(parameter);
  if (count == 0) {
    adamw({parameter, update.grad, update.grad_scale, adamw_lr(update.lr), update.state});
    return;
  }
  if (parameter.numel() == 0) return;

  const Tensor grad = update.grad * update.grad_scale;
  const Tensor& mean = update.remembered("momentum");
  mean += (1 - momentum) * (grad - mean);
  const Tensor direction = nesterov ? mean + (1 - momentum) * (grad - mean) : mean;

  const Shape stacked{count, parameter.size(0) / count, parameter.size(1)};
  const Tensor step = orthogonalized(*this, direction.reshape(stacked));
  const double factor =
      rate_factor(adjust_lr, static_cast<double>(stacked[1]), static_cast<double>(stacked[2]));
  parameter *= 1 - update.lr * weight_decay;
  parameter -= update.lr * factor * step.to(parameter.dtype()).reshape(parameter.shape());
}

}  // namespace troupe::optim
