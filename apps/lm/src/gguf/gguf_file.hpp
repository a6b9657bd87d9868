#pragma once

// Version 3 of ggml's file format:
//
//     "GGUF" │ version │ counts │ keys and their values │ tensors' descriptions │ tensors' data

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "troupe/tensor/weights.hpp"

namespace troupe::lm {

struct GgufFile {
  /// Whole numbers are stored as u32, and the others as f32.
  using Value = std::variant<int64_t, double, bool, std::string, std::vector<int32_t>,
                             std::vector<float>, std::vector<std::string>>;

  std::map<std::string, Value> metadata;
  /// Of f32, bf16, f16 or q8, whose blocks are those of ggml's Q8_0.
  Weights tensors;

  /// Reads the tensors a few rows at a time.
  void write(const std::filesystem::path& path) const;
};

}  // namespace troupe::lm
