#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace troupe::lm {

/// What a generation_config.json says about drawing tokens, under the names of `transformers`.
struct GenerationConfig {
  std::optional<bool> do_sample;
  std::optional<double> temperature, top_p, min_p, repetition_penalty;
  std::optional<int64_t> top_k, max_new_tokens, max_length;
  /// The settings that the file switches on, but Troupe does not support.
  std::vector<std::string> unsupported;

  /// Throws an `InputError` that names the file and the setting.
  static GenerationConfig read(const std::filesystem::path& file);
};

}  // namespace troupe::lm
