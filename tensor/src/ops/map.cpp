#include "ops/map.hpp"

#include <optional>

#include "ops/operand_types.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/reductions.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;
using formulas::Domain;

Tensor run(MapKernel kernel, const Shape& shape, TensorOptions options,
           std::vector<Operand> inputs) {
  for (Operand& input : inputs) {
    if (input.is_tensor()) input = input.tensor().detach().expand(shape);
  }
  const Tensor out = empty(shape, options);
  backend(options.device).map(kernel, out, std::move(inputs));
  return out;
}

class MapBackward {
 public:
  MapBackward(const FormulaInfo& formula, const std::vector<Operand>& operands)
      : formula_(formula) {
    unsigned read = 0;
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool wanted = operands[i].is_tensor() && operands[i].tensor().requires_grad();
      if (wanted && formula.gradients[i].exists) read |= formula.gradients[i].reads;
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      Input& input = inputs_.emplace_back();
      if (const Tensor& tensor = operands[i].tensor(); !tensor.defined()) {
        input.number = operands[i];
      } else {
        input.shape = tensor.shape();
        if ((read >> i & 1) != 0) input.saved = autograd::Saved(tensor);
      }
    }
  }

  Gradients operator()(const Tensor& grad, Needs needs) const {
    Gradients gradients(inputs_.size());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (needs[i]) gradients[i] = sum_to(gradient(static_cast<int>(i), grad), inputs_[i].shape);
    }
    return gradients;
  }

 private:
  struct Input {
    Shape shape;
    std::optional<autograd::Saved> saved;
    Operand number = 0;  // Also stands in for a tensor that no wanted gradient reads.
  };

  Tensor gradient(int operand, const Tensor& grad) const {
    if (formula_.passes_gradient) return grad;
    if (!formula_.gradients[operand].exists) return zeros(inputs_[operand].shape, grad.options());
    std::vector<Operand> operands{grad};
    for (const Input& input : inputs_) {
      operands.push_back(input.saved ? Operand(**input.saved) : input.number);
    }
    return run({formula_.position, operand, compute_type(grad.dtype())}, grad.shape(),
               grad.options(), std::move(operands));
  }

  FormulaInfo formula_;
  std::vector<Input> inputs_;
};

}  // namespace

DType common_type(const FormulaInfo& formula, const std::vector<Operand>& operands) {
  DType tensors = DType::boolean;
  DType numbers = DType::boolean;
  for (const Operand& operand : operands) {
    DType& type = operand.is_tensor() ? tensors : numbers;
    type = promote(type, operand.dtype());
  }
  if (is_floating(tensors)) return tensors;
  if (is_floating(numbers) || formula.domain == Domain::real) return DType::f32;
  return category(numbers) > category(tensors) ? numbers : tensors;
}

Tensor map(std::string_view name, const FormulaInfo& formula, std::vector<Operand> operands) {
  Tensors tensors;
  Tensor first;
  Shape shape;
  for (const Operand& operand : operands) {
    tensors.push_back(operand.tensor());
    if (!operand.is_tensor()) continue;
    if (!first.defined()) first = operand.tensor();
    expect_same_device(name, first, operand.tensor());
    shape = broadcast(name, shape, operand.tensor().shape());
  }

  const DType common = common_type(formula, operands);
  const TensorOptions options{formula.domain == Domain::predicate ? DType::boolean : common,
                              first.defined() ? first.device() : Device{}};
  const MapKernel kernel{.formula = formula.position, .compute = compute_type(common)};
  if (!autograd::is_recorded(tensors)) return run(kernel, shape, options, std::move(operands));
  return autograd::record(name, tensors, run(kernel, shape, options, operands),
                          MapBackward(formula, operands));
}

}  // namespace troupe
