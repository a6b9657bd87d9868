#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "troupe/lm/gpt2.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe::lm {

/// A model as Hugging Face's `transformers` stores it.
struct ModelFolder {
  Gpt2Config config;
  /// Under the model's own names, and checked against it. Empty if the folder has none.
  Weights weights;
  /// config.json as it was read, so that settings which mean nothing here are written back.
  std::string config_text = "{}";
  /// The tokenizer's and generation's files, which are passed on unread.
  std::vector<std::filesystem::path> companions;

  /// Throws an `InputError` for anything missing, damaged or unsupported.
  static ModelFolder read(const std::filesystem::path& folder);

  bool has_tokenizer() const;

  /// Writes this model with other weights. Each file appears whole or not at all, and the files of
  /// an earlier model there are replaced or removed.
  void write(const std::filesystem::path& folder, const Weights& trained) const;

  /// Whether `folder` has a file that `write` would replace or remove.
  static bool occupies(const std::filesystem::path& folder);
};

}  // namespace troupe::lm
