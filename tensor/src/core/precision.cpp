#include "troupe/tensor/precision.hpp"

#include <utility>

namespace troupe {
namespace {
thread_local Precision thread_precision = Precision::fp32;
}

std::string_view to_string(Precision precision) {
  return precision == Precision::bf16 ? "bf16" : "fp32";
}

Precision parse_precision(std::string_view text) {
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    if (text == to_string(precision)) return precision;
  }
  throw InputError("'{}' is not a precision; use fp32 or bf16", printable(text));
}

Precision current_precision() { return thread_precision; }

UsePrecision::UsePrecision(Precision precision)
    : outer_(std::exchange(thread_precision, precision)) {}
UsePrecision::~UsePrecision() { thread_precision = outer_; }

}  // namespace troupe
