#pragma once

// Applies a formula to broadcast operands, and records its gradient.

#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "troupe/tensor/formulas.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// What the operations need to know about a formula, as plain data.
struct FormulaInfo {
  struct Gradient {
    bool exists = false;
    unsigned reads = 0;  ///< Bit i is set if it reads operand i.
  };

  int position = 0;
  formulas::Domain domain = formulas::Domain::real;
  bool passes_gradient = false;
  std::array<Gradient, 3> gradients;
};

/// Whether gradient `Part` of `F` can be computed without operand `Without`; -1 withholds none.
template <class F, int Part, int Without, int... I>
constexpr bool computable(std::integer_sequence<int, I...> /*operands*/) {
  return !std::is_void_v<decltype(formulas::evaluate<F, Part, float>(
      0.F, std::conditional_t < I == Without, formulas::Unused, float > {}...))>;
}

template <class F, int Part, int... I>
constexpr FormulaInfo::Gradient describe_gradient(std::integer_sequence<int, I...> operands) {
  return {.exists = computable<F, Part, -1>(operands),
          .reads = ((computable<F, Part, I>(operands) ? 0U : 1U << I) | ...)};
}

template <class F>
constexpr FormulaInfo describe() {
  constexpr std::make_integer_sequence<int, F::arity> operands;
  return {formulas::All::position<F>,
          F::domain,
          F::passes_gradient,
          {describe_gradient<F, 0>(operands), describe_gradient<F, 1>(operands),
           describe_gradient<F, 2>(operands)}};
}

Tensor map(std::string_view name, const FormulaInfo& formula, std::vector<Operand> operands);

template <class F, class... Operands>
Tensor map(std::string_view name, const Operands&... operands) {
  static_assert(sizeof...(Operands) == F::arity);
  static constexpr FormulaInfo formula = describe<F>();
  return map(name, formula, {Operand(operands)...});
}

/// The type of `formula`'s result; for a predicate, the type in which it compares.
DType common_type(const FormulaInfo& formula, const std::vector<Operand>& operands);

}  // namespace troupe
