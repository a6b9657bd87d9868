#include "text/unicode.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <vector>

#include <utf8proc.h>

namespace troupe::lm {
namespace {

bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }
bool continues(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }
int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

std::string lowercase(std::string_view text) {
  constexpr int32_t dotted_i = 0x130;  // The one capital whose small form is two characters.
  std::string result;
  for (Character c; !text.empty(); text.remove_prefix(std::max<size_t>(c.bytes, 1))) {
    c = first_character(text);
    append_character(utf8proc_tolower(c.code), result);
    if (c.code == dotted_i) append_character(0x307, result);
  }
  return result;
}

/// Sorts combining marks stably by their combining classes.
void order_marks(std::span<int32_t> marks) {
  if (std::ranges::is_sorted(marks, {}, combining_class)) return;
  std::map<int, std::vector<int32_t>> by_class;
  for (const int32_t mark : marks) by_class[combining_class(mark)].push_back(mark);
  auto next = marks.begin();
  for (const auto& [rank, alike] : by_class) next = std::ranges::copy(alike, next).out;
}

/// `utf8proc_map` does the same, but sorts a run of marks in quadratic time.
void append_normalized(std::string_view text, utf8proc_option_t options, std::string& result) {
  std::vector<int32_t> codes;
  for (Character c; !text.empty(); text.remove_prefix(c.bytes)) {
    c = first_character(text);
    std::array<int32_t, 32> parts{};  // The longest decomposition has 18.
    const auto count =
        utf8proc_decompose_char(c.code, parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  for (auto end = codes.begin(); end != codes.end();) {
    const auto marks = std::find_if(end, codes.end(), combining_class);
    end = std::find_if_not(marks, codes.end(), combining_class);
    order_marks({marks, end});
  }
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  for (const int32_t code : codes) append_character(code, result);
}

}  // namespace

Character first_character(std::string_view utf8) {
  int32_t code = 0;
  const auto bytes =
      utf8proc_iterate(reinterpret_cast<const uint8_t*>(utf8.data()), std::ssize(utf8), &code);
  return bytes > 0 ? Character{code, static_cast<size_t>(bytes)} : Character{};
}

Character last_character(std::string_view utf8) {
  if (utf8.empty()) return {};
  return first_character(utf8.substr(character_start(utf8, utf8.size() - 1)));
}

void append_character(int32_t code, std::string& utf8) {
  std::array<uint8_t, 4> bytes{};
  const auto count = utf8proc_encode_char(code, bytes.data());
  utf8.append(bytes.begin(), bytes.begin() + count);
}

size_t valid_length(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    const size_t bytes = is_ascii(text[length]) ? 1 : first_character(text.substr(length)).bytes;
    if (bytes == 0) break;
    length += bytes;
  }
  return length;
}

size_t unfinished_length(std::string_view text) {
  // Only a character's second byte has a restricted range, and one of these two fillers is always
  // within it.
  for (size_t length = std::min<size_t>(text.size(), 3); length > 0; --length) {
    for (const char filler : {'\x80', '\xBF'}) {
      const std::string filled = std::string(text.substr(0, length)).append(3, filler);
      if (first_character(filled).bytes > length) return length;
    }
  }
  return 0;
}

size_t character_start(std::string_view utf8, size_t position) {
  if (position >= utf8.size()) return utf8.size();
  while (position > 0 && continues(utf8[position])) --position;
  return position;
}

size_t grapheme_length(std::string_view utf8) {
  Character before = first_character(utf8);
  size_t length = before.bytes;
  for (int32_t state = 0; length < utf8.size(); length += before.bytes) {
    const Character after = first_character(utf8.substr(length));
    if (utf8proc_grapheme_break_stateful(before.code, after.code, &state)) break;
    before = after;
  }
  return length;
}

CharacterKind kind_of(int32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return CharacterKind::space;
  switch (utf8proc_category_string(code)[0]) {
    case 'L':
    case 'M':
      return CharacterKind::letter;
    case 'N':
      return CharacterKind::number;
    case 'Z':
      return CharacterKind::space;
    default:
      return CharacterKind::other;
  }
}

std::string_view trim_left(std::string_view utf8) {
  for (Character c; kind_of((c = first_character(utf8)).code) == CharacterKind::space;) {
    utf8.remove_prefix(c.bytes);
  }
  return utf8;
}

std::string_view trim_right(std::string_view utf8) {
  for (Character c; kind_of((c = last_character(utf8)).code) == CharacterKind::space;) {
    utf8.remove_suffix(c.bytes);
  }
  return utf8;
}

std::string normalize(std::string_view utf8, Normalization form) {
  using enum Normalization;
  if (form == lowercase) return lm::lowercase(utf8);
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): they are flags.
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | (form == nfc || form == nfkc ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
      (form == nfkc || form == nfkd ? UTF8PROC_COMPAT : 0));

  // ASCII stays as it is, except for a character that a combining mark may follow.
  std::string result;
  for (const auto* next = utf8.begin(); next != utf8.end();) {
    const auto* first = std::find_if_not(next, utf8.end(), is_ascii);
    const auto* last = std::find_if(first, utf8.end(), is_ascii);
    if (first != next) --first;
    result.append(next, first);
    append_normalized({first, last}, options, result);
    next = last;
  }
  return result;
}

}  // namespace troupe::lm
