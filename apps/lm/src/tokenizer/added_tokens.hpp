#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/pattern.hpp"

namespace troupe::lm {

inline constexpr size_t max_added_token_bytes = 256;

/// Tokens that are matched literally in a text, before the text is split into words.
class AddedTokens {
 public:
  struct Token {
    int64_t id = 0;
    bool single_word = false;  ///< The token does not match inside a longer word.
    bool strips_left = false;  ///< The token absorbs the white space on that side.
    bool strips_right = false;
  };

  /// Gets a piece of text, and its offset.
  using EncodePiece = std::function<void(std::string_view, size_t)>;

  void add(std::string_view spelling, const Token& token);

  /// Appends these tokens in `utf8` to `ids`, and leaves what is between them to `encode`. The
  /// leftmost match wins, and the longest if several start there.
  void encode_around(std::string_view utf8, std::vector<int64_t>& ids,
                     const EncodePiece& encode) const;

 private:
  /// The longest token that `utf8` begins with, and its length.
  std::pair<const Token*, size_t> longest_at(std::string_view utf8) const;
  bool touches_word(std::string_view before, std::string_view after) const;

  // A trie of the spellings, whose root is node 0.
  std::vector<std::optional<Token>> nodes_{1};
  std::unordered_map<size_t, size_t> edges_;
  std::bitset<256> first_bytes_;
  std::optional<Pattern> word_character_;
};

}  // namespace troupe::lm
