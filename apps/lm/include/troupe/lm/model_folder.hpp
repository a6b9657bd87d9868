#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "troupe/lm/generation_config.hpp"
#include "troupe/lm/hub.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/lm/text_format.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe::lm {

/// A model as Hugging Face's `transformers` stores it, or a LoRA adapter as PEFT does. Weights
/// are read when they are used, so the files must stay until then. Any thread may use a const one.
struct ModelFolder {
  ModelConfig config;
  /// Under the model's own names, and checked against it. Empty if the folder has none. For an
  /// adapter, those of its base too.
  Weights weights;
  /// config.json as it was read, so that settings which mean nothing here are written back.
  std::string config_text = "{}";
  /// The tokenizer's and generation's files, which are passed on as they are.
  std::vector<std::filesystem::path> companions;
  /// Where the whole model is, and so an adapter's base: an absolute path, or a name on the Hub.
  std::string origin;
  /// Where this was read from, and an adapter's base.
  std::filesystem::path location, base_location;
  /// If the model is tuned on conversations, how they were written. `write` then sees to it that
  /// other tools find that template, and stop at the end of a turn.
  std::optional<TextFormat> chat_format;

  /// Throws an `InputError` for anything missing, damaged or unsupported. An adapter's base is
  /// found with `Hub::from_environment`.
  static ModelFolder read(const std::filesystem::path& folder);
  /// Likewise for a folder or a name on the Hub, where an adapter's base may be too.
  static ModelFolder open(const std::string& model, const Hub& hub);

  bool has_tokenizer() const;
  /// Whether it has trained weights, no tokenizer, and a vocabulary that is not one of bytes.
  bool lacks_tokenizer() const;
  /// If it has no tokenizer, notes in its config that it is trained on bytes and so lacks none.
  void note_byte_tokens();
  GenerationConfig generation_config() const;
  /// Reads the tokenizer and its settings, and throws as `TextFormat::read` does.
  TextFormat text_format() const;

  /// Of `tokens`, those whose rows in the embedding or the head show that they were never trained:
  /// a row that is almost zero, or almost the same as another.
  Ids untrained_tokens(const Ids& tokens) const;
  /// Has a new adapter train the rows of `tokens` whole, starting from the base's.
  void train_rows(const Ids& tokens);

  /// This model with its adapter added into the weights, as each of them is read.
  ModelFolder merged() const;

  /// Writes this model with other weights; under LoRA, only the adapter. The files of an earlier
  /// model there are replaced or removed, and at no moment does a mix of the two load. Throws an
  /// `Error` if a file cannot be written, and a `filesystem_error` if the folder cannot be made.
  void write(const std::filesystem::path& folder, const Weights& trained) const;

  /// Whether any file that this was read from lies in `folder`, or links there.
  bool is_stored_in(const std::filesystem::path& folder) const;
  /// Whether `folder` has a file that `write` would replace or remove.
  static bool occupies(const std::filesystem::path& folder);
  /// Removes those files, but not `kept`.
  static void remove(const std::filesystem::path& folder, const std::filesystem::path& kept = {});
  /// Removes what a killed `write` has left there.
  static void remove_drafts(const std::filesystem::path& folder);
};

/// What it takes to make a model's tokens. The model's weights are not fetched, and its
/// architecture may be any.
struct TokenizerFolder {
  TextFormat format;
  int64_t vocabulary = 256;      ///< The model's, or without a config.json the tokenizer's.
  bool lacks_tokenizer = false;  ///< As in `ModelFolder`.

  /// Finds `model`, and throws, as `ModelFolder::open` does.
  static TokenizerFolder open(const std::string& model, const Hub& hub);
};

}  // namespace troupe::lm
