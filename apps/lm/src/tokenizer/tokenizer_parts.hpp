#pragma once

#include <memory>
#include <mutex>
#include <unordered_set>

#include "tokenizer/added_tokens.hpp"
#include "tokenizer/normalizer.hpp"
#include "tokenizer/pre_tokenizer.hpp"
#include "tokenizer/word_model.hpp"
#include "troupe/lm/tokenizer.hpp"

namespace troupe::lm {

/// The tokenizer's components, in the order in which a text passes through them.
struct Tokenizer::Parts {
  /// A short word and its tokens, in one cache line.
  struct Recent {
    std::array<char, 22> word{};
    uint8_t bytes = 0;
    uint8_t count = 0;
    std::array<int32_t, 10> tokens{};
  };

  AddedTokens raw_tokens;
  TextNormalizer normalizer;
  AddedTokens normalized_tokens;
  PreTokenizer pre_tokenizer;
  std::unique_ptr<WordModel> model;  ///< Null where each byte is a token.
  Ids prefix, suffix;

  std::unordered_map<int64_t, std::string> spellings;  ///< The bytes of each token.
  bool strips_first_space = false;                     ///< In decoding.
  std::unordered_set<int64_t> added_ids;
  int64_t size = 256;

  std::mutex mutex;            // For the patterns' working memory, and `recent`.
  std::vector<Recent> recent;  // A direct-mapped cache of words, indexed by hash.

  /// With `marks_words`, a -1 follows each word.
  Ids encode(std::string_view text, Place place, bool marks_words = false);
  void encode_word(std::string_view word, Ids& ids);
};

}  // namespace troupe::lm
