#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe::lm {

using Ids = std::vector<int64_t>;

/// BPE or Unigram, with the ids that Hugging Face's `tokenizers` gives. Any thread may use it, and
/// copies share their tables.
class Tokenizer {
 public:
  /// Each byte is a token.
  Tokenizer();
  /// From a tokenizer.json, with the `settings` of a tokenizer_config.json. Both throw an
  /// `InputError` for damage, or another kind of tokenizer.
  static Tokenizer read(const std::filesystem::path& path, std::string_view settings = "{}");
  static Tokenizer parse(std::string_view json, std::string_view settings = "{}");

  /// The ids of `text`, without `prefix` and `suffix`. Throws an `InputError` unless `text` is
  /// UTF-8.
  Ids encode(std::string_view text) const;
  /// Encodes the start of a text: `prefix` comes first, unless `text` spells the prefix out itself.
  Ids encode_start(std::string_view text) const;
  /// Encodes what follows other text, so without the space that some tokenizers put before a text.
  Ids encode_continuation(std::string_view text) const;
  /// Whether decoding a whole text takes that space away again.
  bool strips_first_space() const;
  /// What the post-processor puts before a text, such as BOS, and after it.
  const Ids& prefix() const;
  const Ids& suffix() const;

  /// For encoding a long text in pieces: finds an offset near the end of `text` at which the two
  /// sides can be encoded separately, the second as a continuation, and give the same ids, whatever
  /// text follows. It searches back as far as `from`, and returns 0 if there is no such offset.
  size_t find_cut(std::string_view text, size_t from = 0) const;

  /// Empty for an id that has no token.
  std::string_view bytes_of(int64_t id) const;
  /// The id of `text`, if that is one token.
  std::optional<int64_t> id_of(std::string_view text) const;
  /// Whether `id` is one of the tokens, such as <|im_end|>, that were added to the vocabulary.
  bool is_added(int64_t id) const;
  /// One more than the largest id.
  int64_t size() const;

 private:
  struct Parts;
  explicit Tokenizer(std::shared_ptr<Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<Parts> parts_;
};

/// Turns ids back into text as they come. A token may end in the middle of a character. One thread
/// at a time may use it.
class Detokenizer {
 public:
  /// Unless it `starts_text`, its text continues another.
  explicit Detokenizer(Tokenizer tokenizer, bool starts_text = false)
      : tokenizer_(std::move(tokenizer)),
        strips_space_(starts_text && tokenizer_.strips_first_space()) {}

  /// Returns the characters that `id` completes. Invalid bytes become U+FFFD.
  std::string add(int64_t id);
  /// What is left over at the end.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  bool strips_space_;
  std::string pending_;
};

}  // namespace troupe::lm
