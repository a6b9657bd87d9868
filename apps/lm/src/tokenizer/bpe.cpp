#include "tokenizer/bpe.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <queue>

#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

/// tokenizer.json writes a byte that Latin-1 can print as that character, and the other 68 as
/// U+0100 and onward. Returns nothing for a token with any other character.
std::optional<std::string> unspell(std::string_view token) {
  static const std::vector<int> byte_of = [] {
    std::vector<int> table(256, -1);
    for (int byte = 0; byte < 256; ++byte) {
      const bool prints = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      (prints ? table[byte] : table.emplace_back()) = byte;
    }
    return table;
  }();
  std::string bytes;
  for (Character c; !token.empty(); token.remove_prefix(c.bytes)) {
    c = first_character(token);
    if (c.code >= std::ssize(byte_of) || byte_of[c.code] < 0) return {};
    bytes += static_cast<char>(byte_of[c.code]);
  }
  return bytes;
}

/// Old files write a merge as "a b", and new ones as ["a", "b"].
std::pair<std::string, std::string> sides_of(const Json& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return {merge[0], merge[1]};
  }
  const std::string text = merge.is_string() ? merge.get<std::string>() : "";
  const size_t space = text.find(' ');
  if (space == std::string::npos) throw InputError("{} is not a pair of tokens", excerpt(merge));
  return {text.substr(0, space), text.substr(space + 1)};
}

uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

}  // namespace

Bpe::Bpe(Spellings& spellings) {
  std::iota(bytes_.begin(), bytes_.end(), 0);
  for (const int32_t byte : bytes_) spellings[byte] = static_cast<char>(byte);
}

Bpe::Bpe(const Json& model, Spellings& spellings)
    : fuses_unknown_(setting(model, "fuse_unk", false)) {
  refuse_unless(model, "dropout", 0);
  refuse_unless(model, "continuing_subword_prefix", "");
  refuse_unless(model, "end_of_word_suffix", "");
  const Json& vocabulary = member(model, "vocab");
  if (!vocabulary.is_object()) throw InputError("vocab is not an object of tokens and ids");

  const bool ignores_merges = setting(model, "ignore_merges", false);
  bytes_.fill(none);
  spellings.reserve(vocabulary.size());
  for (const auto& [token, value] : vocabulary.get_ref<const Json::object_t&>()) {
    const auto id = static_cast<int32_t>(checked<int64_t>("a token's id", value, token_ids));
    const std::optional<std::string> bytes = unspell(token);
    spellings[id] = bytes.value_or(token);
    if (bytes && bytes->size() == 1) bytes_[static_cast<uint8_t>(bytes->front())] = id;
    if (bytes && ignores_merges) whole_words_[*bytes] = id;
  }
  const auto unknown = setting<std::string>(model, "unk_token", "");
  if (vocabulary.contains(unknown)) unknown_ = vocabulary[unknown];
  within("merges", [&] { read_merges(model); });
}

void Bpe::read_merges(const Json& model) {
  const auto& vocabulary = member(model, "vocab").get_ref<const Json::object_t&>();
  std::unordered_map<std::string_view, int32_t> ids(vocabulary.size());
  for (const auto& [token, id] : vocabulary) ids.emplace(token, id.get<int32_t>());
  const auto id_of = [&](const std::string& token) {
    const auto found = ids.find(token);
    if (found == ids.end()) throw InputError("{} is not in the vocabulary", excerpt(token));
    return found->second;
  };
  const Json::array_t& merges = list_member(model, "merges");
  merges_.reserve(merges.size());
  for (int32_t rank = 0; const Json& merge : merges) {
    const auto [left, right] = sides_of(merge);
    merges_[pair_key(id_of(left), id_of(right))] = {rank++, id_of(left + right)};
  }
}

void Bpe::encode(std::string_view word, std::vector<int64_t>& ids) {
  constexpr size_t most_recent = 1 << 16;
  recent_.resize(most_recent);
  Recent& recent = recent_[std::hash<std::string_view>()(word) % most_recent];
  if (word == std::string_view(recent.word.data(), recent.bytes)) {
    std::copy_n(recent.tokens.begin(), recent.count, std::back_inserter(ids));
    return;
  }
  const std::vector<int32_t> tokens = tokens_of(word);
  ids.insert(ids.end(), tokens.begin(), tokens.end());
  if (word.size() > recent.word.size() || tokens.size() > recent.tokens.size()) return;
  recent.bytes = word.copy(recent.word.data(), word.size());
  recent.count = tokens.size();
  std::ranges::copy(tokens, recent.tokens.begin());
}

std::vector<int32_t> Bpe::tokens_of(std::string_view word) const {
  const auto whole = whole_words_.find(std::string(word));
  if (whole != whole_words_.end()) return {whole->second};
  return merges_.empty() ? start(word) : merge(start(word));
}

Bpe::Merge Bpe::merge_of(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? Merge{} : found->second;
}

std::vector<int32_t> Bpe::start(std::string_view word) const {
  std::vector<int32_t> tokens;
  tokens.reserve(word.size());
  for (bool after_unknown = false; const char byte : word) {
    const int32_t id = bytes_[static_cast<uint8_t>(byte)];
    const bool fuses = std::exchange(after_unknown, id == none) && fuses_unknown_;
    if (id != none) {
      tokens.push_back(id);
    } else if (unknown_ != none && !fuses) {
      tokens.push_back(unknown_);
    }
  }
  return tokens;
}

// The tokens form a linked list, and a priority queue orders the adjacent pairs by rank and then by
// position. An entry that a neighbouring merge has made stale is skipped when it is popped.
std::vector<int32_t> Bpe::merge(std::vector<int32_t> tokens) const {
  const auto end = static_cast<int32_t>(tokens.size());
  std::vector<int32_t> previous(end);
  std::vector<int32_t> next(end);
  std::iota(previous.begin(), previous.end(), -1);
  std::iota(next.begin(), next.end(), 1);
  const auto merge_at = [&](int32_t i) {
    return i < 0 || next[i] == end ? Merge{} : merge_of(tokens[i], tokens[next[i]]);
  };

  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> queue;
  const auto offer = [&](int32_t i) {
    if (const int32_t rank = merge_at(i).rank; rank != none) queue.push(pair_key(rank, i));
  };
  for (int32_t i = 0; i < end; ++i) offer(i);
  while (!queue.empty()) {
    const uint64_t entry = queue.top();
    queue.pop();
    const auto i = static_cast<int32_t>(entry & UINT32_MAX);
    const Merge merge = merge_at(i);
    if (pair_key(merge.rank, i) != entry) continue;
    tokens[i] = merge.id;
    tokens[next[i]] = none;
    next[i] = next[next[i]];
    if (next[i] != end) previous[next[i]] = i;
    offer(previous[i]);
    offer(i);
  }
  std::erase(tokens, none);
  return tokens;
}

}  // namespace troupe::lm
