#pragma once

// What several commands read, and say about it.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "flags/data_flags.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/lm/samples.hpp"

namespace troupe::cli {

/// Throws an `InputError` if `command` was not given `flag`.
void require_flag(bool given, std::string_view command, std::string_view flag);

/// Opens a folder or a name on the Hub. An empty `name` gives the built-in model.
lm::ModelFolder open_model(const std::string& name);

/// Warns if the model's rows do not divide into blocks.
void set_quantization(lm::ModelConfig& config, lm::Quantization quantization);

/// Throws an `InputError` if trained weights have lost their tokenizer.
lm::TextFormat read_text_format(const lm::ModelFolder& model, const ChatFlags& flags);

/// Reads data for a model. Its tokenizer is read once, and only if there is text.
class DataReader {
 public:
  /// `flags` and `model` must outlive the reader.
  DataReader(const DataFlags& flags, const lm::ModelFolder& model)
      : flags_(&flags), model_(&model) {}

  /// With no paths, reads the embedded text. Throws an `InputError` if the chat template leaves out
  /// something that the model would need.
  lm::Corpus read(const std::vector<std::filesystem::path>& paths, lm::DataOptions::Split split);

  const lm::TextFormat& format();
  bool has_read_format() const { return format_.has_value(); }
  lm::TextFormat format_if_read() const { return format_.value_or(lm::TextFormat()); }

 private:
  const DataFlags* flags_;
  const lm::ModelFolder* model_;
  std::optional<lm::TextFormat> format_;
};

/// The sample lengths for `--seq`, which is checked against the model. Without that flag, text gets
/// the `usual` length, and a record the model's whole context.
lm::SampleLengths choose_lengths(std::optional<int64_t> seq, int64_t usual,
                                 const lm::ModelConfig& config);

/// Warns if the model has no saved weights.
void warn_if_untrained(const lm::ModelFolder& model);

/// Whether `path` is `place`, or lies under it.
bool is_within(const std::filesystem::path& path, const std::filesystem::path& place);

/// Makes the folder `out`, and throws now, rather than after the work, if `model` cannot be saved
/// there.
void prepare_output(const std::filesystem::path& out, bool overwrite, const lm::ModelFolder& model);

}  // namespace troupe::cli
