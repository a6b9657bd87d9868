#include "tokenizer/unigram.hpp"

#include <algorithm>

#include "text/unicode.hpp"

namespace troupe::lm {

Unigram::Unigram(const Json& model) : falls_back_on_bytes_(setting(model, "byte_fallback", false)) {
  constexpr size_t max_token_bytes = 256;
  constexpr double unknown_penalty = 10;
  for (const Json& entry : list_member(model, "vocab")) {
    if (!entry.is_array() || entry.size() != 2) {
      throw InputError("{} is not a token and its score", excerpt(entry));
    }
    const auto id =
        static_cast<int32_t>(checked<int64_t>("a token's id", scores_.size(), token_ids));
    const auto token = checked<std::string>("a token", entry[0]);
    if (token.size() > max_token_bytes) {
      throw InputError("the token {} has over {} bytes", excerpt(token), max_token_bytes);
    }
    scores_.push_back(checked<double>("a token's score", entry[1], {-1e300, 1e300}));
    vocabulary_.add(token, id);
    for (size_t end = token.size(); end > 0;) {
      end = character_start(token, end - 1);
      if (!prefixes_.insert(token.substr(0, end)).second) break;
    }
  }
  if (scores_.empty()) throw InputError("vocab has no tokens");
  unknown_score_ = std::ranges::min(scores_) - unknown_penalty;
  unknown_ = static_cast<int32_t>(setting<int64_t>(model, "unk_id", Vocabulary::none,
                                                   {0, static_cast<double>(scores_.size() - 1)}));
}

std::vector<Unigram::Arrival> Unigram::best_arrivals(std::string_view word) const {
  std::vector<Arrival> best(word.size() + 1);
  const auto step_past = [&](size_t at) { return at + first_character(word.substr(at)).bytes; };
  for (size_t start = 0; start < word.size(); start = step_past(start)) {
    const auto offer = [&](size_t end, int32_t id, double score) {
      score += best[start].score;
      if (best[end].id == Vocabulary::none || score > best[end].score)
        best[end] = {score, start, id};
    };
    for (size_t end = step_past(start);; end = step_past(end)) {
      const std::string_view piece = word.substr(start, end - start);
      if (const int32_t id = vocabulary_.id_of(piece); id != Vocabulary::none) {
        offer(end, id, scores_[id]);
      } else if (end == step_past(start)) {
        if (unknown_ == Vocabulary::none) {
          throw InputError("the tokenizer has no token for {}, and no unk_id", excerpt(piece));
        }
        offer(end, unknown_, unknown_score_);
      }
      if (end == word.size() || !prefixes_.contains(piece)) break;
    }
  }
  return best;
}

std::vector<int32_t> Unigram::tokens_of(std::string_view word) const {
  const std::vector<Arrival> best = best_arrivals(word);
  std::vector<std::string_view> pieces;  // From the last. A run of unknown characters is one.
  for (size_t end = word.size(), start = 0; end > 0; end = start) {
    start = best[end].start;
    while (best[end].id == unknown_ && start > 0 && best[start].id == unknown_) {
      start = best[start].start;
    }
    pieces.push_back(word.substr(start, end - start));
  }
  std::ranges::reverse(pieces);
  std::vector<int32_t> tokens;
  for (const std::string_view piece : pieces) {
    const int32_t id = vocabulary_.id_of(piece);
    if (id == Vocabulary::none && falls_back_on_bytes_ && vocabulary_.spell_in_bytes(piece, tokens))
      continue;
    tokens.push_back(id == Vocabulary::none ? unknown_ : id);
  }
  return tokens;
}

}  // namespace troupe::lm
