#pragma once

#include <mutex>
#include <optional>
#include <unordered_set>
#include <vector>

#include "text/unicode.hpp"
#include "tokenizer/added_tokens.hpp"
#include "tokenizer/bpe.hpp"
#include "tokenizer/pattern.hpp"
#include "troupe/lm/tokenizer.hpp"

namespace troupe::lm {

/// One step of cutting a text into words.
struct Split {
  std::optional<Pattern> pattern;
  bool keeps_matches = true;
  bool keeps_gaps = true;
  bool adds_space = false;  ///< Puts a space before a text that does not begin with one.
};

/// The tokenizer's components, in the order in which a text passes through them.
struct Tokenizer::Parts {
  AddedTokens raw_tokens;
  std::vector<Normalization> normalizer;
  AddedTokens normalized_tokens;
  std::vector<Split> splits;
  Spellings spellings;
  Bpe bpe{spellings};
  Ids prefix, suffix;
  std::unordered_set<int64_t> added_ids;

  int64_t size = 256;
  std::mutex mutex;  // For the patterns' and the BPE's working memory.

  std::string normalize(std::string_view text) const;
  /// With `marks_words`, a -1 follows each word.
  Ids encode(std::string_view text, bool marks_words);
  void encode_words(std::string_view text, size_t step, bool marks_words, Ids& ids);
};

}  // namespace troupe::lm
