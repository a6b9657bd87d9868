#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/json.hpp"

namespace troupe::lm {

/// The bytes of each token, by id.
using Spellings = std::unordered_map<int64_t, std::string>;

/// Byte-pair encoding: a word starts as its bytes, and neighbours merge in the order of a list.
class Bpe {
 public:
  /// Each byte is a token, and nothing merges.
  explicit Bpe(Spellings& spellings);
  /// From the "model" of a tokenizer.json. Both add their tokens to `spellings`.
  Bpe(const Json& model, Spellings& spellings);

  void encode(std::string_view word, std::vector<int64_t>& ids);

 private:
  static constexpr int32_t none = -1;

  struct Merge {
    int32_t rank = none;
    int32_t id = none;
  };

  /// A short word and its tokens, in one cache line.
  struct Recent {
    std::array<char, 22> word{};
    uint8_t bytes = 0;
    uint8_t count = 0;
    std::array<int32_t, 10> tokens{};
  };

  void read_merges(const Json& model);
  Merge merge_of(int32_t left, int32_t right) const;
  std::vector<int32_t> tokens_of(std::string_view word) const;
  std::vector<int32_t> start(std::string_view word) const;
  std::vector<int32_t> merge(std::vector<int32_t> tokens) const;

  std::array<int32_t, 256> bytes_{};
  int32_t unknown_ = none;  // For a byte without a token. With none, such a byte is dropped.
  bool fuses_unknown_ = false;
  std::unordered_map<uint64_t, Merge> merges_;
  std::unordered_map<std::string, int32_t> whole_words_;  // Under ignore_merges, every token.
  std::vector<Recent> recent_;  // A direct-mapped cache of words, indexed by hash.
};

}  // namespace troupe::lm
