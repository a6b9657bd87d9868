#include "tokenizer/bpe.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <queue>

#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

/// A byte-level vocabulary writes a byte that Latin-1 can print as that character, and the other 68
/// as U+0100 and onward.
constexpr std::array<int32_t, 256> character_of_byte = [] {
  std::array<int32_t, 256> table{};
  for (int32_t byte = 0, spare = 256; byte < 256; ++byte) {
    const bool prints = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    table[byte] = prints ? byte : spare++;
  }
  return table;
}();

std::string spell_bytes(std::string_view bytes) {
  std::string spelled;
  for (const uint8_t byte : bytes) append_character(character_of_byte[byte], spelled);
  return spelled;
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

std::optional<std::string> unspell_bytes(std::string_view token) {
  static const std::vector<int> byte_of = [] {
    std::vector<int> table(std::ranges::max(character_of_byte) + 1, -1);
    for (int byte = 0; byte < 256; ++byte) table[character_of_byte[byte]] = byte;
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

Bpe::Bpe(const Json& model, bool is_byte_level)
    : is_byte_level_(is_byte_level),
      fuses_unknown_(setting(model, "fuse_unk", false)),
      falls_back_on_bytes_(setting(model, "byte_fallback", false)),
      ignores_merges_(setting(model, "ignore_merges", false)) {
  refuse_unless(model, "dropout", 0);
  refuse_unless(model, "continuing_subword_prefix", "");
  refuse_unless(model, "end_of_word_suffix", "");
  const Json& vocabulary = member(model, "vocab");
  if (!vocabulary.is_object()) throw InputError("vocab is not an object of tokens and ids");
  for (const auto& [token, id] : vocabulary.get_ref<const Json::object_t&>()) {
    vocabulary_.add(token, static_cast<int32_t>(checked<int64_t>("a token's id", id, token_ids)));
  }
  if (!member(model, "unk_token").is_null()) {
    unknown_ = vocabulary_.id_of(required<std::string>(model, "unk_token"));
  }
  within("merges", [&] { read_merges(model); });
}

void Bpe::read_merges(const Json& model) {
  const auto id_of = [&](const std::string& token) {
    const int32_t id = vocabulary_.id_of(token);
    if (id == none) throw InputError("{} is not in the vocabulary", excerpt(token));
    return id;
  };
  const Json::array_t& merges = list_member(model, "merges");
  merges_.reserve(merges.size());
  for (int32_t rank = 0; const Json& merge : merges) {
    const auto [left, right] = sides_of(merge);
    merges_[pair_key(id_of(left), id_of(right))] = {rank++, id_of(left + right)};
    if (!is_byte_level_)
      joined_.insert(pair_key(last_character(left).code, first_character(right).code));
  }
}

size_t Bpe::first_part(std::string_view word) const {
  if (is_byte_level_ || ignores_merges_) return word.size();
  const auto is_known = [&](size_t at, Character c) {
    return vocabulary_.id_of(word.substr(at, c.bytes)) != none;
  };
  Character before = first_character(word);
  for (size_t at = before.bytes; at < word.size(); at += before.bytes) {
    const Character after = first_character(word.substr(at));
    if (!joined_.contains(pair_key(before.code, after.code)) &&
        is_known(at - before.bytes, before) && is_known(at, after)) {
      return at;
    }
    before = after;
  }
  return word.size();
}

std::vector<int32_t> Bpe::tokens_of(std::string_view word) const {
  const std::string spelled = is_byte_level_ ? spell_bytes(word) : std::string(word);
  const int32_t whole = ignores_merges_ ? vocabulary_.id_of(spelled) : none;
  return whole != none ? std::vector{whole} : merge(start(spelled));
}

Bpe::Merge Bpe::merge_of(int32_t left, int32_t right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? Merge{} : found->second;
}

// As in `tokenizers`, the unknown token waits for the next known character, so bytes overtake it.
std::vector<int32_t> Bpe::start(std::string_view word) const {
  std::vector<int32_t> tokens;
  bool owes_unknown = false;
  for (std::string_view character; !word.empty(); word.remove_prefix(character.size())) {
    character = word.substr(0, first_character(word).bytes);
    const int32_t id = vocabulary_.id_of(character);
    if (id == none && falls_back_on_bytes_ && vocabulary_.spell_in_bytes(character, tokens))
      continue;
    if (owes_unknown && (id != none || !fuses_unknown_)) tokens.push_back(unknown_);
    owes_unknown = id == none && unknown_ != none;
    if (id != none) tokens.push_back(id);
  }
  if (owes_unknown) tokens.push_back(unknown_);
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
