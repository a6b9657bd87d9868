// The members of Tensor that copy into new memory.

#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe {
namespace {

Tensor copy_as(const Tensor& x, TensorOptions options) {
  const Tensor out = empty(x.shape(), options);
  backend(options.device.is_cpu() ? x.device() : options.device).copy(out, x);
  return autograd::record(
      "copy", {x}, out,
      [from = x.options()](const Tensor& grad, autograd::Needs) -> autograd::Gradients {
        return {grad.to(from)};
      });
}

}  // namespace

Tensor Tensor::clone() const { return copy_as(*this, options()); }

Tensor Tensor::to(TensorOptions options) const {
  return options.dtype == dtype() && options.device == device() ? *this : copy_as(*this, options);
}

}  // namespace troupe
