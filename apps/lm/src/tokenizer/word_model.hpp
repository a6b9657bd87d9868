#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <fmt/format.h>

namespace troupe::lm {

/// Lets a table of strings be searched for a view.
struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;  // NOLINT(readability-identifier-naming): the standard's name.
};

/// Ids by their tokens, as tokenizer.json writes those.
class Vocabulary {
 public:
  static constexpr int32_t none = -1;

  void add(std::string token, int32_t id) { ids_[std::move(token)] = id; }
  int32_t id_of(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? none : found->second;
  }
  const auto& ids() const { return ids_; }

  /// Appends the tokens such as <0x0A> that stand for the bytes of `text`, if there is one for
  /// each.
  bool spell_in_bytes(std::string_view text, std::vector<int32_t>& tokens) const {
    const size_t before = tokens.size();
    for (const uint8_t byte : text) {
      tokens.push_back(id_of(fmt::format("<0x{:02X}>", byte)));
      if (tokens.back() != none) continue;
      tokens.resize(before);
      return false;
    }
    return true;
  }

 private:
  std::unordered_map<std::string, int32_t, TextHash, std::equal_to<>> ids_;
};

/// Turns a word into tokens.
class WordModel {
 public:
  WordModel() = default;
  WordModel(const WordModel&) = delete;
  WordModel& operator=(const WordModel&) = delete;
  virtual ~WordModel() = default;

  virtual const Vocabulary& vocabulary() const = 0;

  /// The length of a start of `word` that has the same tokens alone as it has there.
  virtual size_t first_part(std::string_view word) const { return word.size(); }
  virtual std::vector<int32_t> tokens_of(std::string_view word) const = 0;
};

}  // namespace troupe::lm
