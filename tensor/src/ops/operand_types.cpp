#include "ops/operand_types.hpp"

#include "troupe/tensor/precision.hpp"

namespace troupe {

void expect_floating(std::string_view operation, const Tensor& x) {
  if (!is_floating(x.dtype()))
    throw TypeError("{}: {} is not floating point", operation, x.dtype());
}

void expect_same_device(std::string_view operation, const Tensor& a, const Tensor& b) {
  if (a.device() != b.device()) {
    throw TypeError("{}: one tensor is on {} and another on {}", operation, a.device(), b.device());
  }
}

void expect_same_options(std::string_view operation, const Tensor& a, const Tensor& b) {
  expect_same_device(operation, a, b);
  if (a.dtype() != b.dtype()) {
    throw TypeError("{}: one tensor is {} and another {}; convert one with to()", operation,
                    a.dtype(), b.dtype());
  }
}

DType product_type(std::string_view operation, std::initializer_list<Tensor> operands) {
  const auto rounds = [](const Tensor& x) {
    return !x.defined() || x.dtype() == DType::f32 || x.dtype() == DType::bf16;
  };
  const bool mixed =
      current_precision() == Precision::bf16 && std::ranges::all_of(operands, rounds);
  const Tensor& first = *operands.begin();
  for (const Tensor& x : operands) {
    if (x.defined()) (mixed ? expect_same_device : expect_same_options)(operation, first, x);
  }
  return mixed ? DType::bf16 : first.dtype();
}

Tensor as_index(std::string_view operation, const Tensor& index) {
  if (index.dtype() != DType::i64 && index.dtype() != DType::i32) {
    throw TypeError("{}: indices are i64 or i32, not {}", operation, index.dtype());
  }
  return index.to(DType::i64);
}

}  // namespace troupe
