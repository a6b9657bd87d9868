#include "tokenizer/pattern.hpp"

#include <algorithm>
#include <array>
#include <cctype>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

constexpr size_t max_pattern_bytes = 16 << 10;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string pcre2_message(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

/// The patterns are written for Oniguruma, whose \s is Unicode's White_Space. PCRE2's \s also
/// matches U+180E.
std::string with_unicode_spaces(std::string_view expression) {
  std::string result;
  for (size_t i = 0; i < expression.size();) {
    const std::string_view item = expression.substr(i, expression[i] == '\\' ? 2 : 1);
    if (item == "\\s" || item == "\\S") {
      result += item == "\\s" ? "\\p{White_Space}" : "\\P{White_Space}";
    } else {
      result += item;
    }
    i += item.size();
  }
  return result;
}

}  // namespace

struct Pattern::Compiled {
  Owned<pcre2_code> code{nullptr, pcre2_code_free};
  Owned<pcre2_match_data> match{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owned<pcre2_match_context> context{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

Pattern::Pattern(std::string_view expression) : compiled_(std::make_shared<Compiled>()) {
  if (expression.size() > max_pattern_bytes) {
    throw InputError("a pattern has {} bytes, and the limit is {}", expression.size(),
                     max_pattern_bytes);
  }
  const std::string text = with_unicode_spaces(expression);
  int error = 0;
  size_t offset = 0;
  compiled_->code.reset(pcre2_compile(
      units(text), text.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
      &error, &offset, nullptr));
  if (!compiled_->code) {
    throw InputError("the pattern '{}' is not valid: {}", expression.substr(0, 100),
                     pcre2_message(error));
  }
  // Where a system forbids generated code, this fails and the pattern is interpreted.
  pcre2_jit_compile(compiled_->code.get(), PCRE2_JIT_COMPLETE);
  pcre2_set_heap_limit(compiled_->context.get(), 64 << 10);  // In KiB.
}

Pattern Pattern::literal(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (std::ispunct(static_cast<unsigned char>(c)) != 0) escaped += '\\';
    escaped += c;
  }
  return Pattern(escaped);
}

std::optional<Pattern::Match> Pattern::find(std::string_view utf8, size_t from) const {
  const size_t most_steps = std::min<size_t>(10'000 + 16 * (utf8.size() - from), UINT32_MAX);
  pcre2_set_match_limit(compiled_->context.get(), most_steps);
  const int result =
      pcre2_match(compiled_->code.get(), units(utf8), utf8.size(), from, PCRE2_NO_UTF_CHECK,
                  compiled_->match.get(), compiled_->context.get());
  if (result == PCRE2_ERROR_NOMATCH) return {};
  if (result < 0) throw InputError("the tokenizer's pattern fails: {}", pcre2_message(result));
  const size_t* range = pcre2_get_ovector_pointer(compiled_->match.get());
  return Match{range[0], range[1]};
}

}  // namespace troupe::lm
