#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace troupe::lm {

struct Character {
  int32_t code = 0;
  size_t bytes = 0;  ///< 0 where there is no valid character.
};

Character first_character(std::string_view utf8);
Character last_character(std::string_view utf8);
void append_character(int32_t code, std::string& utf8);

/// How many bytes at the start of `text` are valid UTF-8.
size_t valid_length(std::string_view text);
/// How many bytes at the start of `text` could begin one character.
size_t unfinished_length(std::string_view text);
/// The start of the character that holds byte `position`, or the end of the text.
size_t character_start(std::string_view utf8, size_t position);

/// The bytes of the first grapheme cluster: a character, with any that combine with it.
size_t grapheme_length(std::string_view utf8);

/// A mark counts as a letter.
enum class CharacterKind : uint8_t { letter, number, space, other };
CharacterKind kind_of(int32_t code);

std::string_view trim_left(std::string_view utf8);
std::string_view trim_right(std::string_view utf8);
inline std::string_view trim(std::string_view utf8) { return trim_right(trim_left(utf8)); }

enum class Normalization : uint8_t { nfc, nfd, nfkc, nfkd, lowercase };
std::string normalize(std::string_view utf8, Normalization form);

/// A name as people may type it, for comparing: trimmed, and in lower case.
inline std::string folded(std::string_view utf8) {
  return normalize(trim(utf8), Normalization::lowercase);
}

}  // namespace troupe::lm
