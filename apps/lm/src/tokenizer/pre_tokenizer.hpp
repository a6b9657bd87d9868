#pragma once

#include <functional>
#include <optional>

#include "tokenizer/steps.hpp"

namespace troupe::lm {

/// Cuts a text into words, which no token crosses.
class PreTokenizer {
 public:
  using TakeWord = std::function<void(std::string_view)>;

  PreTokenizer() = default;
  /// From the "pre_tokenizer" of a tokenizer.json. `adds_space` overrules what that says about a
  /// space before a text.
  PreTokenizer(const Json& part, std::optional<bool> adds_space);

  /// Whether the vocabulary spells bytes, and not characters.
  bool is_byte_level() const { return is_byte_level_; }

  void each_word(std::string_view text, Place place, const TakeWord& take, size_t step = 0) const;

  /// What becomes of a pattern's matches.
  enum class Delimiter : uint8_t { isolated, removed, joins_previous, joins_next, contiguous };
  /// Which pieces get a space before them, unless they have one.
  enum class Prefix : uint8_t { never, first, always };

  struct Split {
    std::optional<Pattern> pattern;
    Delimiter delimiter = Delimiter::isolated;
    bool inverted = false;  ///< Whether the gaps are the delimiters.
    Prefix prefix = Prefix::never;
    std::string space = " ";  ///< What stands for a space from here on.
  };

 private:
  std::vector<Split> splits_;
  bool is_byte_level_ = false;
};

}  // namespace troupe::lm
