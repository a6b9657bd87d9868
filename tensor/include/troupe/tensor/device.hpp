#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "troupe/tensor/dtype.hpp"

namespace troupe {

/// Where a tensor's memory is, and which back end computes on it. The first use of a GPU that this
/// build or machine lacks is an `InputError`.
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

/// How many devices of a kind this process can use: one CPU, and no GPU without the CUDA plug-in or
/// a driver. Any thread may call this and `has_context`, and neither creates a context.
int device_count(Device::Kind kind);

/// Whether this process has a context on a GPU, which takes some of its memory.
bool has_context(Device device);

}  // namespace troupe

template <>
struct fmt::formatter<troupe::Device> : troupe::FormatAsString {};
