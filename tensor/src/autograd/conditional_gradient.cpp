#include "troupe/tensor/conditional_gradient.hpp"

#include "core/history.hpp"
#include "troupe/tensor/elementwise.hpp"

namespace troupe::autograd {

Tensor condition_of(const Tensor& gradient) {
  return gradient.defined() ? gradient.history().condition : Tensor();
}

Tensor only_if(const Tensor& gradient, const Tensor& condition) {
  if (!condition.defined()) return gradient;
  Tensor alias = gradient.detach();
  alias.history().condition = condition;
  return alias;
}

// Out of place, since a gradient may be shared with other nodes or with the caller.
Tensor add_gradient(const Tensor& sum, const Tensor& term) {
  return sum.defined() ? only_if(sum + term, any_exists({sum, term})) : term;
}

Tensor any_exists(const Tensors& gradients) {
  Tensor any;
  for (const Tensor& gradient : gradients) {
    if (!gradient.defined()) continue;
    const Tensor& condition = gradient.history().condition;
    if (!condition.defined()) return {};
    any = any.defined() && !any.is(condition) ? logical_or(any, condition) : condition;
  }
  return any;
}

Tensor if_it_exists(const Tensor& gradient) {
  const Tensor condition = condition_of(gradient);
  return !condition.defined() || condition.item<bool>() ? gradient : Tensor();
}

}  // namespace troupe::autograd
