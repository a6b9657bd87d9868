#include "troupe/lm/tokenizer.hpp"

#include <algorithm>

#include "text/unicode.hpp"
#include "tokenizer/tokenizer_parts.hpp"

namespace troupe::lm {
namespace {

constexpr std::string_view replacement_character = "\uFFFD";

}  // namespace

Ids Tokenizer::Parts::encode(std::string_view text, Place place, bool marks_words) {
  if (const size_t valid = valid_length(text); valid != text.size()) {
    throw InputError("the text is not valid UTF-8, at byte {}", valid);
  }
  Ids ids;
  if (!model) {
    for (const uint8_t byte : text) ids.push_back(byte);
    return ids;
  }
  const std::scoped_lock lock(mutex);
  const PreTokenizer::TakeWord take = [&](std::string_view word) {
    for (size_t length = 0; !word.empty(); word.remove_prefix(length)) {
      length = model->first_part(word);
      encode_word(word.substr(0, length), ids);
      if (marks_words) ids.push_back(-1);
    }
  };
  raw_tokens.encode_around(text, ids, [&](std::string_view raw, size_t raw_offset) {
    Place outer = place_at(raw_offset, place);
    normalized_tokens.encode_around(normalizer(raw, outer), ids,
                                    [&](std::string_view plain, size_t offset) {
                                      pre_tokenizer.each_word(plain, place_at(offset, outer), take);
                                    });
  });
  return ids;
}

void Tokenizer::Parts::encode_word(std::string_view word, Ids& ids) {
  constexpr size_t most_recent = 1 << 16;
  recent.resize(most_recent);
  Recent& slot = recent[std::hash<std::string_view>()(word) % most_recent];
  if (word == std::string_view(slot.word.data(), slot.bytes)) {
    std::copy_n(slot.tokens.begin(), slot.count, std::back_inserter(ids));
    return;
  }
  const std::vector<int32_t> tokens = model->tokens_of(word);
  ids.insert(ids.end(), tokens.begin(), tokens.end());
  if (word.size() > slot.word.size() || tokens.size() > slot.tokens.size()) return;
  slot.bytes = word.copy(slot.word.data(), word.size());
  slot.count = tokens.size();
  std::ranges::copy(tokens, slot.tokens.begin());
}

Tokenizer::Tokenizer() : parts_(std::make_shared<Parts>()) {
  for (int64_t byte = 0; byte < parts_->size; ++byte)
    parts_->spellings[byte] = static_cast<char>(byte);
}

Ids Tokenizer::encode(std::string_view text) const { return parts_->encode(text, Place::start); }

Ids Tokenizer::encode_continuation(std::string_view text) const {
  return parts_->encode(text, Place::continuation);
}

bool Tokenizer::strips_first_space() const { return parts_->strips_first_space; }
const Ids& Tokenizer::prefix() const { return parts_->prefix; }
const Ids& Tokenizer::suffix() const { return parts_->suffix; }
int64_t Tokenizer::size() const { return parts_->size; }
bool Tokenizer::is_added(int64_t id) const { return parts_->added_ids.contains(id); }

Ids Tokenizer::encode_start(std::string_view text) const {
  Ids ids = encode(text);
  if (std::ranges::mismatch(prefix(), ids).in1 != prefix().end()) {
    ids.insert(ids.begin(), prefix().begin(), prefix().end());
  }
  return ids;
}

// No rule holds for every pattern, so this tries the places where a run of letters, digits or
// symbols ends. It takes the first place at which cutting does not change the words around it.
size_t Tokenizer::find_cut(std::string_view text, size_t from) const {
  constexpr size_t context = 2 * max_added_token_bytes;
  constexpr int most_tries = 64;
  if (!parts_->model) return text.size();
  size_t cut = character_start(text, text.size() - std::min(text.size(), context));
  for (int tries = 0; tries < most_tries && cut > std::max(from, context);) {
    const Character before = last_character(text.substr(0, cut));
    const CharacterKind kind = kind_of(before.code);
    if (kind != CharacterKind::space && kind != kind_of(first_character(text.substr(cut)).code)) {
      const size_t begin = character_start(text, cut - context);
      const size_t end = character_start(text, cut + context);
      const auto words = [&](size_t first, size_t last) {
        return parts_->encode(text.substr(first, last - first), Place::continuation, true);
      };
      Ids apart = words(begin, cut);
      std::ranges::copy(words(cut, end), std::back_inserter(apart));
      if (apart == words(begin, end)) return cut;
      ++tries;
    }
    cut -= std::max<size_t>(before.bytes, 1);
  }
  return 0;
}

std::string_view Tokenizer::bytes_of(int64_t id) const {
  const auto found = parts_->spellings.find(id);
  return found == parts_->spellings.end() ? std::string_view() : found->second;
}

std::optional<int64_t> Tokenizer::id_of(std::string_view text) const {
  for (const Ids& ids : {encode(text), encode_continuation(text)}) {
    if (ids.size() == 1) return ids[0];
  }
  return {};
}

std::string Detokenizer::add(int64_t id) {
  pending_ += tokenizer_.bytes_of(id);
  if (std::exchange(strips_space_, false) && pending_.starts_with(' ')) pending_.erase(0, 1);
  std::string text;
  for (;;) {
    const size_t valid = valid_length(pending_);
    text.append(pending_, 0, valid);
    pending_.erase(0, valid);
    const size_t unfinished = unfinished_length(pending_);
    if (unfinished == pending_.size()) return text;
    text += replacement_character;
    pending_.erase(0, std::max<size_t>(unfinished, 1));
  }
}

std::string Detokenizer::finish() {
  return std::string(std::exchange(pending_, {}).empty() ? "" : replacement_character);
}

}  // namespace troupe::lm
