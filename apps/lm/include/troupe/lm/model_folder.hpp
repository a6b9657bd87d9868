#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "troupe/lm/generation_config.hpp"
#include "troupe/lm/hub.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/lm/other_parts.hpp"
#include "troupe/lm/text_format.hpp"
#include "troupe/tensor/file.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe::lm {

/// A model as Hugging Face's `transformers` stores it, or a LoRA adapter as PEFT does. Weights are
/// read when they are used, so the files must stay until then. Any thread may use a const
/// `ModelFolder`.
struct ModelFolder {
  ModelConfig config;
  /// The weights under the model's own names, checked against the model. Empty if the folder has
  /// none. An adapter's weights include those of its base model.
  Weights weights;
  /// config.json as it was read, so that settings which mean nothing here are written back.
  std::string config_text = "{}";
  /// The tokenizer's and generation's files, by name, which are passed on as they are. They stay
  /// open, so that a long run can save them even if their folder has gone.
  std::map<std::string, std::shared_ptr<const InputFile>> companions;
  /// Where the full model is, which for an adapter is its base: an absolute path, or a name on the
  /// Hub.
  std::string origin;
  /// The folders that this model and, for an adapter, its base were read from.
  std::filesystem::path location, base_location;
  /// If the model is tuned on conversations, the format that they were rendered in. `write` then
  /// makes sure that other tools find that template, and stop at the end of a turn.
  std::optional<TextFormat> chat_format;
  /// Those of the whole model, and those of an adapter.
  OtherParts other_parts, adapter_parts;
  /// adapter_config.json as it was read, which is written back with its own spelling of the
  /// targets. Empty for a new adapter.
  std::string adapter_text;

  /// Throws an `InputError` for anything missing, damaged or unsupported. An adapter's base is
  /// found with `Hub::from_environment`.
  static ModelFolder read(const std::filesystem::path& folder);
  /// Like `read`, for a folder or a name on the Hub. An adapter's base is found with `hub` too.
  static ModelFolder open(const std::string& model, const Hub& hub);

  bool has_tokenizer() const;
  /// Whether it has trained weights, no tokenizer, and a vocabulary that is not one of bytes.
  bool lacks_tokenizer() const;
  /// If the model has no tokenizer, notes in its config that its tokens are bytes, so that
  /// `lacks_tokenizer` is false.
  void note_byte_tokens();
  GenerationConfig generation_config() const;
  /// Reads the tokenizer and its settings, and throws as `TextFormat::read` does.
  TextFormat text_format() const;

  /// Gives a whole model a new adapter. Tied tables stay tied, so training either in full trains
  /// both. A name that the model lacks is an `InputError`.
  void add_adapter(const Lora& lora);

  /// The subset of `tokens` whose rows in the embedding or the head show that they were never
  /// trained: a row that is almost zero, or almost the same as another row.
  Ids untrained_tokens(const Ids& tokens) const;
  /// Makes a new adapter train the rows of `tokens` in full, starting from the base model's rows.
  /// It leaves out a table that the adapter trains otherwise.
  void train_rows(const Ids& tokens);

  /// This model with its adapter merged into the weights. Each weight is merged when it is read.
  ModelFolder merged() const;

  /// Writes this model with other weights; under LoRA, only the adapter. The files of an earlier
  /// model there are replaced or removed, and at no moment does a mix of the two load. Throws an
  /// `Error` if a file cannot be written, and a `filesystem_error` if the folder cannot be made.
  void write(const std::filesystem::path& folder, const Weights& trained) const;

  /// Whether any file that this was read from lies in `folder`, or links there.
  bool is_stored_in(const std::filesystem::path& folder) const;
  /// Whether `folder` has a file that `write` would replace or remove.
  static bool occupies(const std::filesystem::path& folder);
  /// Removes the files that `occupies` looks for, except `kept`.
  static void remove(const std::filesystem::path& folder, const std::filesystem::path& kept = {});
  /// Removes what a killed `write` has left there.
  static void remove_drafts(const std::filesystem::path& folder);
};

/// Only the files that are needed to tokenize for a model. The model's weights are not fetched, and
/// it may have any architecture.
struct TokenizerFolder {
  TextFormat format;
  int64_t vocabulary = 256;      ///< The model's, or without a config.json the tokenizer's.
  bool lacks_tokenizer = false;  ///< As in `ModelFolder`.

  /// Finds `model`, and throws, as `ModelFolder::open` does.
  static TokenizerFolder open(const std::string& model, const Hub& hub);
};

}  // namespace troupe::lm
