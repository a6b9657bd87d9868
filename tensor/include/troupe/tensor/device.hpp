#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "troupe/tensor/dtype.hpp"

namespace troupe {

/// Where a tensor's memory is, and which back end computes on it.
struct Device {
  enum class Kind : uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  bool is_cpu() const { return kind == Kind::cpu; }
  bool is_cuda() const { return kind == Kind::cuda; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// As "cpu" or "cuda:1".
std::string to_string(Device device);

/// From "cpu", "cuda:1", or "cuda" for the first GPU. Anything else is an `InputError`.
Device parse_device(std::string_view text);

}  // namespace troupe

template <>
struct fmt::formatter<troupe::Device> : troupe::FormatAsString {};
