#pragma once

#include <cstdint>
#include <string_view>

#include "troupe/tensor/dtype.hpp"

namespace troupe {

/// What matrix products, convolutions and attention compute in.
enum class Precision : uint8_t {
  fp32,
  /// These operations round f32 operands to bf16, add in f32, and give bf16. Weights, their
  /// gradients, the statistics of norms and losses stay in f32.
  bf16,
};

std::string_view to_string(Precision precision);
/// From "fp32" or "bf16". Anything else is an `InputError`.
Precision parse_precision(std::string_view text);

/// The calling thread's precision, which starts as fp32.
Precision current_precision();

/// Sets the calling thread's precision until the scope ends. A backward pass computes as its
/// forward pass did, wherever it is called.
class [[nodiscard]] UsePrecision {
 public:
  explicit UsePrecision(Precision precision);
  UsePrecision(const UsePrecision&) = delete;
  UsePrecision& operator=(const UsePrecision&) = delete;
  ~UsePrecision();

 private:
  Precision outer_;
};

}  // namespace troupe

template <>
struct fmt::formatter<troupe::Precision> : troupe::FormatAsString {};
