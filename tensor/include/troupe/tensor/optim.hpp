#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe::optim {

/// The state that an update rule keeps for one parameter.
struct State {
  int64_t steps = 0;  ///< Updates so far, the present one included.
  std::map<std::string, Tensor> tensors;
};

/// What a rule is given to update one parameter. The rule changes `parameter` in place.
struct Update {
  Tensor parameter;
  Tensor grad;  ///< Still to be multiplied by `grad_scale`.
  double grad_scale = 1;
  double lr = 0;
  State* state = nullptr;

  /// The state tensor called `name`, which starts as zeros in the parameter's shape.
  const Tensor& remembered(const std::string& name) const;
};

// A rule is any struct with a default learning rate `lr` and a call operator. These three compute
// what their namesakes in PyTorch do.

struct SGD {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;

  void operator()(const Update& update) const;
};

struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  /// Only parameters of this rank or more decay: 2 spares biases and the gains of norms.
  int decay_from_rank = 0;

  void operator()(const Update& update) const;
};

/// Hidden matrices take steps that are made nearly orthogonal, in bf16. All other parameters take
/// `adamw`: those that are not matrices, an `nn::Embedding`'s weight and whatever is tied to it,
/// and those given to `exclude_from_muon`.
struct Muon {
  /// What multiplies the rate, for a matrix of r rows and c columns.
  enum class AdjustLr : uint8_t {
    original,            ///< sqrt(max(1, r / c))
    match_rms_adamw,     ///< 0.2 sqrt(max(r, c)), with which AdamW's rate and decay suit Muon too.
    spectral_unclamped,  ///< sqrt(r / c)
  };
  struct Coefficients {
    double a = 3.4445, b = -4.7750, c = 2.0315;
  };

  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  Coefficients ns_coefficients;  ///< Of the Newton-Schulz iteration.
  double eps = 1e-7;
  int ns_steps = 5;
  AdjustLr adjust_lr = AdjustLr::original;
  AdamW adamw;  ///< A schedule that changes `lr` changes this rule's rate in proportion.

  void operator()(const Update& update) const;
  /// Throws an `InputError` for a setting that is out of range, as every update does.
  void check() const;
  /// The rate of `adamw`, when a schedule has set Muon's own to `present_lr`.
  double adamw_lr(double present_lr) const;
};

/// Tells `Muon` that a parameter is `count` matrices of equal shape, one below the other, as the
/// weights of experts are. With 0 the parameter takes AdamW. Call it where the parameter is made.
void set_muon_matrices(const Tensor& parameter, int64_t count);
/// By default 1 for a matrix. It is always 0 for any other parameter.
int64_t muon_matrices(const Tensor& parameter);
/// For a matrix that is not hidden, such as a model's head.
inline void exclude_from_muon(const Tensor& parameter) { set_muon_matrices(parameter, 0); }

/// Applies rules to groups of parameters. One thread uses it at a time, and while it steps or frees
/// gradients no other thread may use those parameters.
class Optimizer {
 public:
  struct Group {
    Tensors parameters;
    std::function<void(const Update&)> rule;
    double lr = 0;  ///< Change it between steps to follow a schedule.
    std::vector<State> states;
  };

  Optimizer() = default;
  template <class Rule>
  Optimizer(const Tensors& parameters, const Rule& rule) {
    add_group(parameters, rule);
  }

  /// A parameter that an earlier group has is an `InputError`.
  template <class Rule>
  void add_group(const Tensors& parameters, const Rule& rule) {
    add_group(parameters, rule, rule.lr);
  }
  void add_group(const Tensors& parameters, std::function<void(const Update&)> rule, double lr);
  std::vector<Group>& groups() { return groups_; }
  void set_lr(double lr);

  /// Updates each parameter that has a gradient, as if that were multiplied by `grad_scale`. Throws
  /// during a capture, and if a gradient was left in an `rpc::Context`.
  void step(double grad_scale = 1);
  /// Frees the gradients.
  void zero_grad();

 private:
  std::vector<Group> groups_;
  // Parameters hold this token weakly, to tell whether they still have an optimizer.
  std::shared_ptr<void> identity_ = std::make_shared<char>();
};

/// The sum of `x`'s squares, as one f64. The bits do not depend on `x`'s strides.
Tensor sum_of_squares(const Tensor& x);

/// The factor that brings `norm` down to `max_norm`, as PyTorch computes it; 1 if `max_norm` is 0.
double clip_factor(double norm, double max_norm);

/// Scales the gradients so that their joint norm is at most `max_norm`; returns the norm before.
/// It waits for the current stream.
double clip_grad_norm(const Tensors& parameters, double max_norm);

}  // namespace troupe::optim
