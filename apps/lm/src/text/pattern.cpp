#include "text/pattern.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <mutex>

#define ONIG_ESCAPE_UCHAR_COLLISION  // ICU has a UChar too.
#include <oniguruma.h>

#include "text/unicode.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

constexpr size_t max_pattern_bytes = 16 << 10;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

const OnigUChar* units(std::string_view text) {
  return reinterpret_cast<const OnigUChar*>(text.empty() ? "" : text.data());
}

std::string onig_message(int code, OnigErrorInfo* where = nullptr) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> text{};
  onig_error_code_to_str(text.data(), code, where);
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

struct Pattern::Compiled {
  Owned<OnigRegexType> code{nullptr, onig_free};
  Owned<OnigRegion> match{onig_region_new(), [](OnigRegion* x) { onig_region_free(x, 1); }};
  Owned<OnigMatchParam> limits{onig_new_match_param(), onig_free_match_param};
};

Pattern::Pattern(std::string_view expression, Syntax syntax)
    : compiled_(std::make_shared<Compiled>()) {
  if (expression.size() > max_pattern_bytes) {
    throw InputError("a pattern has {} bytes, and the limit is {}", expression.size(),
                     max_pattern_bytes);
  }
  static std::mutex mutex;  // Oniguruma builds shared tables when a pattern first needs them.
  const std::scoped_lock lock(mutex);
  OnigEncoding encoding = ONIG_ENCODING_UTF8;
  onig_initialize(&encoding, 1);
  const std::array syntaxes{ONIG_SYNTAX_ONIGURUMA, ONIG_SYNTAX_ASIS, ONIG_SYNTAX_PYTHON};
  OnigRegex code = nullptr;
  OnigErrorInfo where{};
  const int status =
      onig_new(&code, units(expression), units(expression) + expression.size(), ONIG_OPTION_NONE,
               encoding, syntaxes[static_cast<size_t>(syntax)], &where);
  if (status != ONIG_NORMAL) {
    throw InputError("the pattern '{}' is not valid: {}",
                     expression.substr(0, character_start(expression, 100)),
                     onig_message(status, &where));
  }
  compiled_->code.reset(code);
}

Pattern Pattern::of_python(std::string_view expression) {
  return {fmt::format(R"(\A(?:{})\Z)", expression), Syntax::python};
}

std::optional<Pattern::Match> Pattern::find(std::string_view utf8, size_t from) const {
  if (utf8.size() > INT_MAX)
    throw InputError("a text of {} bytes is too long to search", utf8.size());
  const size_t left = utf8.size() - from;
  OnigMatchParam* limits = compiled_->limits.get();
  const size_t most_retries = 100'000 + 64 * left;
  onig_set_retry_limit_in_match_of_match_param(limits, most_retries);
  onig_set_retry_limit_in_search_of_match_param(limits, most_retries);
  onig_set_match_stack_limit_size_of_match_param(limits,
                                                 std::min<size_t>(100'000 + 8 * left, 1 << 25));
  const OnigUChar* begin = units(utf8);
  const OnigUChar* end = begin + utf8.size();
  OnigRegion* match = compiled_->match.get();
  const int result = onig_search_with_param(compiled_->code.get(), begin, end, begin + from, end,
                                            match, ONIG_OPTION_NONE, limits);
  if (result == ONIG_MISMATCH) return {};
  if (result < 0) throw InputError("a pattern fails: {}", onig_message(result));
  // \K may move a match's start anywhere.
  const auto last = std::max<size_t>(match->end[0], from);
  return Match{std::clamp<size_t>(match->beg[0], from, last), last};
}

void Pattern::each_part(std::string_view utf8,
                        const std::function<void(Match, bool)>& visit) const {
  size_t done = 0;
  bool has_matched = false;
  for (size_t from = 0; from <= utf8.size();) {
    const std::optional<Match> match = find(utf8, from);
    if (!match) break;
    from = match->end;
    if (match->begin == match->end) {
      from += std::max<size_t>(first_character(utf8.substr(from)).bytes, 1);
      if (has_matched && match->end == done) continue;
    }
    if (done < match->begin) visit({done, match->begin}, false);
    visit(*match, true);
    done = match->end;
    has_matched = true;
  }
  if (done < utf8.size()) visit({done, utf8.size()}, false);
}

}  // namespace troupe::lm
