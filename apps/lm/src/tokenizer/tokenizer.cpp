#include "troupe/lm/tokenizer.hpp"

#include <algorithm>

#include "tokenizer/tokenizer_parts.hpp"

namespace troupe::lm {
namespace {

constexpr std::string_view replacement_character = "\uFFFD";

/// Appends the added tokens of `text` to `ids`, and leaves what is between them to `encode_rest`.
void encode_around(const AddedTokens& tokens, std::string_view text, Ids& ids,
                   const auto& encode_rest) {
  while (const auto found = tokens.find(text)) {
    encode_rest(found->before);
    ids.push_back(found->id);
    text = found->after;
  }
  encode_rest(text);
}

}  // namespace

std::string Tokenizer::Parts::normalize(std::string_view text) const {
  std::string result(text);
  for (const Normalization form : normalizer) result = lm::normalize(result, form);
  return result;
}

Ids Tokenizer::Parts::encode(std::string_view text, bool marks_words) {
  if (const size_t valid = valid_length(text); valid != text.size()) {
    throw InputError("the text is not valid UTF-8, at byte {}", valid);
  }
  const std::scoped_lock lock(mutex);
  Ids ids;
  encode_around(raw_tokens, text, ids, [&](std::string_view raw) {
    encode_around(normalized_tokens, normalize(raw), ids,
                  [&](std::string_view plain) { encode_words(plain, 0, marks_words, ids); });
  });
  return ids;
}

void Tokenizer::Parts::encode_words(std::string_view text, size_t step, bool marks_words,
                                    Ids& ids) {
  if (text.empty()) return;
  if (step == splits.size()) {
    bpe.encode(text, ids);
    if (marks_words) ids.push_back(-1);
    return;
  }
  const Split& split = splits[step];
  std::string spaced;
  if (split.adds_space && text[0] != ' ') text = spaced.append(" ").append(text);
  const auto pass_on = [&](bool kept, size_t begin, size_t end) {
    if (kept) encode_words(text.substr(begin, end - begin), step + 1, marks_words, ids);
  };
  size_t done = 0;
  for (size_t from = 0; split.pattern && from < text.size();) {
    const auto match = split.pattern->find(text, from);
    if (!match) break;
    pass_on(split.keeps_gaps, done, match->begin);
    pass_on(split.keeps_matches, match->begin, match->end);
    from = done = match->end;
    if (match->begin == match->end) from += first_character(text.substr(from)).bytes;
  }
  pass_on(split.keeps_gaps, done, text.size());
}

Tokenizer::Tokenizer() : parts_(std::make_shared<Parts>()) {}

Ids Tokenizer::encode(std::string_view text) const { return parts_->encode(text, false); }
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
  if (parts_->splits.empty()) return text.size();
  size_t cut = character_start(text, text.size() - std::min(text.size(), context));
  for (int tries = 0; tries < most_tries && cut > std::max(from, context);) {
    const Character before = last_character(text.substr(0, cut));
    const CharacterKind kind = kind_of(before.code);
    if (kind != CharacterKind::space && kind != kind_of(first_character(text.substr(cut)).code)) {
      const size_t begin = character_start(text, cut - context);
      const size_t end = character_start(text, cut + context);
      const auto words = [&](size_t first, size_t last) {
        return parts_->encode(text.substr(first, last - first), true);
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
  const Ids ids = encode(text);
  return ids.size() == 1 ? std::optional(ids[0]) : std::nullopt;
}

std::string Detokenizer::add(int64_t id) {
  pending_ += tokenizer_.bytes_of(id);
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
