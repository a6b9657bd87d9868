#include "tokenizer/normalizer.hpp"

#include <cstring>
#include <map>

#include <openssl/evp.h>

#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

/// SentencePiece's table of replacements. It is the size of a trie, that trie as a double array of
/// 32-bit units, and then the replacements, each ended by a NUL.
class CharacterMap {
 public:
  explicit CharacterMap(const std::string& base64) {
    std::string bytes(base64.size(), '\0');
    const int size = EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()),
                                     reinterpret_cast<const uint8_t*>(base64.data()),
                                     static_cast<int>(base64.size()));
    uint32_t trie_bytes = 0;
    if (size >= 4) std::memcpy(&trie_bytes, bytes.data(), 4);
    if (trie_bytes < 4 || int64_t{trie_bytes} + 4 > size) refuse();
    units_.resize(trie_bytes / 4);
    std::memcpy(units_.data(), &bytes[4], 4 * units_.size());
    replacements_ = bytes.substr(4 + trie_bytes, size - 4 - trie_bytes);
  }

  // As in `tokenizers`, a short grapheme is replaced whole if any start of it is in the table.
  std::string operator()(std::string_view text, Place /*place*/) const {
    constexpr size_t longest_grapheme = 5;
    std::string result;
    for (std::string_view rest; !text.empty();) {
      rest = text.substr(0, grapheme_length(text));
      text.remove_prefix(rest.size());
      if (const auto whole = rest.size() <= longest_grapheme ? find(rest) : std::nullopt) {
        result += *whole;
        continue;
      }
      for (std::string_view one; !rest.empty(); rest.remove_prefix(one.size())) {
        one = rest.substr(0, first_character(rest).bytes);
        result += find(one).value_or(one);
      }
    }
    return result;
  }

 private:
  [[noreturn]] static void refuse() { throw InputError("precompiled_charsmap is damaged"); }

  /// The replacement for the shortest start of `text` that has one.
  std::optional<std::string_view> find(std::string_view text) const {
    const auto unit_at = [&](size_t i) { return i < units_.size() ? units_[i] : UINT32_MAX; };
    const auto offset_of = [](uint32_t unit) { return (unit >> 10) << ((unit & 0x200) >> 6); };
    size_t node = offset_of(unit_at(0));
    for (const uint8_t byte : text) {
      const uint32_t unit = unit_at(node ^= byte);
      if (byte == 0 || (unit & 0x8000'00FF) != byte) break;
      node ^= offset_of(unit);
      if ((unit & 0x100) == 0) continue;  // No key ends here.
      const size_t start = unit_at(node) & 0x7FFF'FFFF;
      if (start > replacements_.size()) refuse();
      const std::string_view replacement(&replacements_[start]);
      if (valid_length(replacement) != replacement.size()) refuse();
      return replacement;
    }
    return {};
  }

  std::vector<uint32_t> units_;
  std::string replacements_;
};

auto replacing(const Json& step) {
  return [pattern = pattern_of(step), content = required<std::string>(step, "content")](
             std::string_view text, Place) {
    std::string result;
    pattern.each_part(text, [&](Pattern::Match part, bool is_match) {
      result += is_match ? content : text.substr(part.begin, part.end - part.begin);
    });
    return result;
  };
}

auto stripping(const Json& step) {
  return [left = setting(step, "strip_left", false), right = setting(step, "strip_right", false)](
             std::string_view text, Place& place) {
    if (left && place != Place::continuation && trim_left(text).size() < text.size()) {
      text = trim_left(text);
      place = Place::after_break;
    }
    return std::string(right ? trim_right(text) : text);
  };
}

}  // namespace

TextNormalizer::TextNormalizer(const Json& part, bool may_prepend) {
  using enum Normalization;
  static const std::map<std::string, Normalization> forms{
      {"NFC", nfc}, {"NFD", nfd}, {"NFKC", nfkc}, {"NFKD", nfkd}, {"Lowercase", lowercase}};
  for (const Json* step : steps_of(part, "normalizers")) {
    const std::string type = type_of(*step);
    if (const auto found = forms.find(type); found != forms.end()) {
      steps_.emplace_back(
          [form = found->second](std::string_view text, Place) { return normalize(text, form); });
    } else if (type == "Prepend") {
      const std::string prefix = may_prepend ? required<std::string>(*step, "prepend") : "";
      steps_.emplace_back([prefix](std::string_view text, Place place) {
        return (place == Place::continuation ? "" : prefix) + std::string(text);
      });
    } else if (type == "Replace") {
      steps_.emplace_back(replacing(*step));
    } else if (type == "Strip") {
      steps_.emplace_back(stripping(*step));
    } else if (type == "Precompiled") {
      steps_.emplace_back(CharacterMap(required<std::string>(*step, "precompiled_charsmap")));
    } else {
      refuse_step("normalizer", *step);
    }
  }
}

std::string TextNormalizer::operator()(std::string_view text, Place& place) const {
  // Steps that each lengthen a text could together make it vast.
  constexpr size_t most_growth = 64;
  std::string result(text);
  for (const auto& step : steps_) {
    if (result.empty()) break;
    result = step(result, place);
    if (result.size() <= most_growth * text.size()) continue;
    throw InputError("the normalizer makes a text over {} times as long", most_growth);
  }
  return result;
}

}  // namespace troupe::lm
