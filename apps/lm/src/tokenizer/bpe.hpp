#pragma once

#include <unordered_set>

#include "text/json.hpp"
#include "tokenizer/word_model.hpp"

namespace troupe::lm {

/// The bytes that a token of a byte-level vocabulary spells; nothing if it has other characters.
std::optional<std::string> unspell_bytes(std::string_view token);

/// Byte-pair encoding: a word starts as its bytes or characters, and neighbours merge in the order
/// of a list.
class Bpe final : public WordModel {
 public:
  /// From the "model" of a tokenizer.json.
  Bpe(const Json& model, bool is_byte_level);

  const Vocabulary& vocabulary() const override { return vocabulary_; }
  /// SentencePiece's BPE takes a whole text as one word. This ends a part between two characters
  /// that no merge brings together.
  size_t first_part(std::string_view word) const override;
  std::vector<int32_t> tokens_of(std::string_view word) const override;

 private:
  static constexpr int32_t none = Vocabulary::none;

  struct Merge {
    int32_t rank = none;
    int32_t id = none;
  };

  void read_merges(const Json& model);
  Merge merge_of(int32_t left, int32_t right) const;
  std::vector<int32_t> start(std::string_view word) const;
  std::vector<int32_t> merge(std::vector<int32_t> tokens) const;

  Vocabulary vocabulary_;
  bool is_byte_level_, fuses_unknown_, falls_back_on_bytes_, ignores_merges_;
  int32_t unknown_ = none;  // For a character without a token. With none, it is dropped.
  std::unordered_map<uint64_t, Merge> merges_;
  std::unordered_set<uint64_t> joined_;  // The characters on either side of each merge's seam.
};

}  // namespace troupe::lm
