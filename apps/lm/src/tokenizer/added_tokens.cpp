#include "tokenizer/added_tokens.hpp"

#include "text/unicode.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

size_t edge(size_t node, char byte) { return node << 8 | static_cast<uint8_t>(byte); }

}  // namespace

void AddedTokens::add(std::string_view spelling, const Token& token) {
  if (spelling.empty()) return;
  if (spelling.size() > max_added_token_bytes) {
    throw InputError("the added token {} has {} bytes, and the limit is {}", token.id,
                     spelling.size(), max_added_token_bytes);
  }
  size_t node = 0;
  for (const char byte : spelling) {
    const auto [found, is_new] = edges_.try_emplace(edge(node, byte), nodes_.size());
    if (is_new) nodes_.emplace_back();
    node = found->second;
  }
  nodes_[node] = token;
  if (token.single_word && !word_character_) {
    word_character_.emplace(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  }
  first_bytes_.set(edge(0, spelling[0]));
}

std::pair<const AddedTokens::Token*, size_t> AddedTokens::longest_at(std::string_view utf8) const {
  std::pair<const Token*, size_t> longest;
  for (size_t node = 0, length = 0; length < utf8.size();) {
    const auto found = edges_.find(edge(node, utf8[length++]));
    if (found == edges_.end()) break;
    node = found->second;
    if (nodes_[node]) longest = {&*nodes_[node], length};
  }
  return longest;
}

bool AddedTokens::touches_word(std::string_view before, std::string_view after) const {
  const std::string_view last = before.substr(before.size() - last_character(before).bytes);
  const std::string_view first = after.substr(0, first_character(after).bytes);
  return word_character_ && (word_character_->find(last, 0) || word_character_->find(first, 0));
}

void AddedTokens::encode_around(std::string_view utf8, std::vector<int64_t>& ids,
                                const EncodePiece& encode) const {
  size_t done = 0;
  for (size_t i = 0; first_bytes_.any() && i < utf8.size(); ++i) {
    if (!first_bytes_[edge(0, utf8[i])]) continue;
    const auto [token, length] = longest_at(utf8.substr(i));
    if (token == nullptr) continue;
    const std::string_view after = utf8.substr(i + length);
    if (!token->single_word || !touches_word(utf8.substr(0, i), after)) {
      const std::string_view before = utf8.substr(done, i - std::min(done, i));
      encode(token->strips_left ? trim_right(before) : before, done);
      ids.push_back(token->id);
      done = utf8.size() - (token->strips_right ? trim_left(after) : after).size();
    }
    i += length - 1;
  }
  encode(utf8.substr(done), done);
}

}  // namespace troupe::lm
