// The members of Tensor that change its elements.

#include "core/layout.hpp"
#include "ops/map.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/backend.hpp"

namespace troupe {
namespace {

/// Whether two storages overlap. Distinct storages can, if both were imported through DLPack.
bool share_memory(const Storage& a, const Storage& b) {
  constexpr std::less<> before;
  return a.device() == b.device() && before(a.data(), b.data() + b.bytes()) &&
         before(b.data(), a.data() + a.bytes());
}

/// Checks that `target` may be changed, and returns `source`, cloned if the change could overwrite
/// it.
Operand prepare(std::string_view operation, const Tensor& target, const Operand& source) {
  if (autograd::is_recorded({target, source.tensor()})) {
    throw Error(
        "{}: autograd does not record changes in place; make a new tensor, as in "
        "x = x + y, or open a NoGrad scope",
        operation);
  }
  const Shape shape = source.is_tensor() ? source.tensor().shape() : Shape{};
  if (broadcast(operation, target.shape(), shape) != target.shape()) {
    throw ShapeError("{}: {} does not broadcast to {}", operation, shape, target.shape());
  }
  begin_write(operation, target);
  if (!source.is_tensor()) return source;

  Tensor from = source.tensor().detach();
  const bool same_elements = from.raw_data() == target.raw_data() &&
                             from.dtype() == target.dtype() && from.shape() == target.shape() &&
                             from.strides() == target.strides();
  if (share_memory(*from.storage(), *target.storage()) && !same_elements) from = from.clone();
  return from.expand(target.shape());
}

template <class F>
void update(std::string_view operation, const Tensor& target, const Operand& other) {
  static constexpr FormulaInfo formula = describe<F>();
  const DType common = common_type(formula, {target, other});
  if (category(common) > category(target.dtype())) {
    throw TypeError("{}: the result is {}, which {} cannot hold", operation, common,
                    target.dtype());
  }
  if (other.is_tensor()) expect_same_device(operation, target, other.tensor());
  backend(target.device())
      .map({.formula = formula.position, .compute = compute_type(common)}, target,
           {target, prepare(operation, target, other)});
}

}  // namespace

const Tensor& Tensor::copy_(const Operand& source) const {
  transfer(*this, prepare("copy_", *this, source));
  return *this;
}

const Tensor& Tensor::operator+=(const Operand& other) const {
  update<formulas::Add>("+=", *this, other);
  return *this;
}

const Tensor& Tensor::operator-=(const Operand& other) const {
  update<formulas::Sub>("-=", *this, other);
  return *this;
}

const Tensor& Tensor::operator*=(const Operand& other) const {
  update<formulas::Mul>("*=", *this, other);
  return *this;
}

const Tensor& Tensor::operator/=(const Operand& other) const {
  update<formulas::Div>("/=", *this, other);
  return *this;
}

}  // namespace troupe
