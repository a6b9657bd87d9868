#pragma once

// Replacing the tensors in a kernel's arguments, whatever holds them.

#include <ranges>
#include <tuple>

#include "cpu/backend.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu {

inline auto tensor_fields(RandomDraw& x) { return std::tie(x.key); }
inline auto tensor_fields(ProjectionArgs& x) { return std::tie(x.out, x.x, x.weight, x.start); }
inline auto tensor_fields(NormArgs& x) { return std::tie(x.x, x.weight, x.statistics); }
inline auto tensor_fields(BatchNormArgs& x) { return std::tie(x.x, x.gain, x.mean, x.variance); }
inline auto tensor_fields(AttentionInputs& x) { return std::tie(x.query, x.key, x.value); }
inline auto tensor_fields(AttentionArgs& x) {
  return std::tie(x.inputs, x.out, x.normalizers, x.draw);
}
inline auto tensor_fields(RotationArgs& x) { return std::tie(x.x, x.cosines, x.sines); }
inline auto tensor_fields(CrossEntropyArgs& x) {
  return std::tie(x.logits, x.targets, x.normalizers);
}
inline auto tensor_fields(ConvolutionArgs& x) { return std::tie(x.parts); }
inline auto tensor_fields(Groups& x) { return std::tie(x.choices, x.choosers, x.ends); }
inline auto tensor_fields(GroupedProductArgs& x) {
  return std::tie(x.out, x.rows, x.weights, x.ends, x.start);
}
inline auto tensor_fields(CausalFilterArgs& x) { return std::tie(x.x, x.taps); }
inline auto tensor_fields(DeltaRuleInputs& x) {
  return std::tie(x.query, x.key, x.value, x.log_decay, x.strength);
}
inline auto tensor_fields(DeltaRuleArgs& x) {
  return std::tie(x.query, x.key, x.value, x.decay, x.strength, x.errors, x.state);
}
inline auto tensor_fields(AdamWArgs& x) {
  return std::tie(x.parameter, x.grad, x.mean, x.mean_square, x.scalars, x.grad_rows);
}

/// Replaces each defined tensor `x` in `argument` by `change(x)`.
template <class T>
void replace_tensors(T& argument, const auto& change) {
  if constexpr (std::is_same_v<T, Tensor>) {
    if (argument.defined()) argument = change(argument);
  } else if constexpr (std::is_same_v<T, Operand>) {
    if (argument.is_tensor()) argument = change(argument.tensor());
  } else if constexpr (std::ranges::range<T>) {
    for (auto& element : argument) replace_tensors(element, change);
  } else if constexpr (requires { tensor_fields(argument); }) {
    std::apply([&](auto&... fields) { (replace_tensors(fields, change), ...); },
               tensor_fields(argument));
  }
}

/// Runs an f32 kernel at once, on f32 copies of the arguments that are bf16. The arguments listed
/// in `written` are outputs: they are not read, and receive the rounded results.
template <auto Kernel, class... Args>
void run_widened(const Tensors& written, Args... args) {
  std::vector<std::pair<Tensor, Tensor>> results;
  const auto widen = [&](const Tensor& x) {
    if (x.dtype() != DType::bf16) return x;
    Tensor wide = empty(x.shape());
    if (std::ranges::count(written, x.raw_data(), &Tensor::raw_data) > 0) {
      results.emplace_back(x, wide);
    } else {
      copy(wide, x);
    }
    return wide;
  };
  (replace_tensors(args, widen), ...);
  Kernel(args...);
  for (const auto& [narrow, wide] : results) copy(narrow, wide);
}

}  // namespace troupe::cpu
