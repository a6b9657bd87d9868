#include "chat/encoder.hpp"

#include <algorithm>
#include <array>
#include <exception>

#include "text/unicode.hpp"
#include "troupe/tensor/losses.hpp"

namespace troupe::lm {
namespace {

/// A text that was tokenized whole, and where its tokens lie in it.
class TokenizedText {
 public:
  TokenizedText(const Tokenizer& tokenizer, std::string_view text)
      : tokenizer_(&tokenizer), text_(text), ids_(tokenizer.encode(text)) {
    if (!align()) spans_.clear();
  }

  const Ids& ids() const { return ids_; }

  /// The index of the token that holds `byte`, or else of the next token; at the text's end, the
  /// number of tokens.
  size_t token_at(size_t byte) const {
    if (spans_.empty()) {
      const Ids before = tokenizer_->encode(text_.substr(0, character_start(text_, byte)));
      return std::ranges::mismatch(ids_, before).in1 - ids_.begin();
    }
    const auto is_before = [&](const Span& span) { return span.begin < byte && span.end <= byte; };
    return std::ranges::partition_point(spans_, is_before) - spans_.begin();
  }

  /// The number of tokens that begin before `byte`, which is not 0.
  size_t tokens_before(size_t byte) const {
    if (spans_.empty()) return std::min(token_at(byte - 1) + 1, ids_.size());
    return std::ranges::lower_bound(spans_, byte, {}, &Span::begin) - spans_.begin();
  }

  bool is_space(size_t token) const {
    const std::string_view bytes = tokenizer_->bytes_of(ids_[token]);
    return bytes.find_first_not_of(" \t\r\n") == std::string_view::npos;
  }

 private:
  struct Span {
    size_t begin, end;
  };

  /// Finds each token in the text. The tokenizer may have put a space before one, or have dropped
  /// white space beside an added token.
  bool align() {
    size_t at = 0;
    for (const int64_t id : ids_) {
      const std::string_view bytes = tokenizer_->bytes_of(id);
      const std::string_view bare = bytes.substr(bytes.starts_with(' ') ? 1 : 0);
      if (!text_.substr(at).starts_with(bytes) && !text_.substr(at).starts_with(bare)) {
        at = text_.size() - trim_left(text_.substr(at)).size();
        if (!text_.substr(at).starts_with(bare)) return false;
        // A space that is a token of its own belongs with what follows it.
        if (!spans_.empty() && spans_.back().begin == spans_.back().end) spans_.back() = {at, at};
      }
      spans_.push_back({at, at + (text_.substr(at).starts_with(bytes) ? bytes : bare).size()});
      at = spans_.back().end;
    }
    return trim_left(text_.substr(at)).empty();
  }

  const Tokenizer* tokenizer_;
  std::string_view text_;
  Ids ids_;
  std::vector<Span> spans_;  // Empty if the tokens spell another text, as after normalization.
};

/// The range of tokens of `turn`, from the first token that overlaps it through the token that ends
/// it.
std::pair<size_t, size_t> tokens_of(const Turn& turn, const TokenizedText& text, const Ids& stops) {
  const Ids& ids = text.ids();
  const auto is_stop = [&](size_t i) {
    return i < ids.size() && std::ranges::count(stops, ids[i]) > 0;
  };
  const size_t first = text.token_at(turn.begin);
  size_t end = turn.end > turn.begin ? std::max(text.tokens_before(turn.end), first) : first;
  size_t last = end;  // Past the last token that is not white space.
  while (last > first && text.is_space(last - 1)) --last;
  if (turn.is_marked) {
    if (last > first && is_stop(last - 1)) return {first, last};
    for (size_t i = first; i < end; ++i) {
      if (is_stop(i)) return {first, end};
    }
  }
  size_t limit = end;
  while (limit < ids.size() && text.is_space(limit)) ++limit;
  limit = std::max(limit + 1, text.token_at(turn.next));
  for (size_t i = text.token_at(turn.content_end); i < limit; ++i) {
    if (is_stop(i)) return {first, i + 1};
  }
  return {first, turn.is_marked ? end : last};
}

bool loses_something(const RenderedConversation& rendered) {
  return std::ranges::any_of(rendered.omissions, &Omission::is_essential);
}

/// Whether `text` has a null content printed as "None", as Jinja does in a template that does not
/// expect nulls.
bool writes_null(const ChatRenderer& renderer, const Conversation& conversation,
                 std::string_view text) try {
  const auto count_nones = [](std::string_view in) {
    int count = 0;
    for (size_t at = 0; (at = in.find("None", at)) != std::string_view::npos; ++at) ++count;
    return count;
  };
  const int nones = count_nones(text);
  return nones > 0 && nones > count_nones(renderer
                                              .render(with_empty_contents(conversation).messages,
                                                      conversation.variables)
                                              .text);
} catch (const InputError&) {
  return false;
}

/// Renders the first spelling of the conversation that the template writes faithfully. Failing
/// that, it returns the first spelling that renders at all, with its omissions. If none renders, it
/// throws the first error.
RenderedConversation render_any_spelling(const ChatRenderer& renderer,
                                         const Conversation& conversation) {
  std::optional<RenderedConversation> imperfect;
  std::exception_ptr first_error;
  constexpr std::array changes{with_empty_contents, with_quoted_arguments,
                               with_every_reasoning_key};
  for (unsigned subset = 0; subset < 1U << changes.size(); ++subset) {
    Conversation spelling = conversation;
    for (size_t i = 0; i < changes.size(); ++i) {
      if ((subset >> i & 1) != 0) spelling = changes[i](std::move(spelling));
    }
    if (subset > 0 && spelling.messages == conversation.messages) continue;
    try {
      RenderedConversation rendered = render_turns(renderer, spelling);
      if (writes_null(renderer, spelling, rendered.text)) continue;
      if (!loses_something(rendered)) return rendered;
      if (!imperfect) imperfect = std::move(rendered);
    } catch (const InputError&) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (!imperfect) std::rethrow_exception(first_error);
  return *std::move(imperfect);
}

}  // namespace

ChatEncoder::ChatEncoder(const TextFormat& format)
    : tokenizer_(&format.tokenizer), renderer_(format), stops_(format.stops()) {}

EncodedConversation ChatEncoder::encode(const Conversation& conversation) const {
  const RenderedConversation rendered = render_any_spelling(renderer_, conversation);
  const TokenizedText text(*tokenizer_, rendered.text);
  const Ids& ids = text.ids();
  EncodedConversation result{ids, Ids(ids.size(), ignore_index), rendered.omissions};
  for (const Turn& turn : rendered.learned) {
    const auto [first, end] = tokens_of(turn, text, stops_);
    bool is_ended = false;
    // Nothing comes before the first token to predict it from.
    for (size_t i = std::max<size_t>(first, 1); i < end; ++i) {
      result.labels[i] = ids[i];
      if (text.is_space(i)) continue;
      is_ended = tokenizer_->is_added(ids[i]) || std::ranges::count(stops_, ids[i]) > 0;
    }
    if (!is_ended) result.ends_turns = false;
  }
  return result;
}

}  // namespace troupe::lm
