#include <algorithm>
#include <charconv>

#include "jinja/syntax.hpp"
#include "text/unicode.hpp"

namespace troupe::lm::jinja {
namespace {

constexpr std::string_view decimal_digits = "0123456789";

bool is_name_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}

bool take_prefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

/// Removes the first character of `text` and returns it, if it is among `choices`. Otherwise 0.
char take_one_of(std::string_view& text, std::string_view choices) {
  if (text.empty() || choices.find(text[0]) == std::string_view::npos) return 0;
  return std::exchange(text, text.substr(1))[0];
}

/// Removes digits, with single underscores between them, and adds them to `number`.
bool take_digits(std::string_view& text, std::string_view digits, std::string& number) {
  const size_t before = number.size();
  for (std::string_view rest = text;
       !rest.empty() && digits.find(rest[0]) != std::string_view::npos;) {
    number += take_one_of(rest, digits);
    text = rest;
    take_prefix(rest, "_");
  }
  return number.size() > before;
}

/// Jinja2 turns each line break into "\n", and drops one that ends the source.
std::string with_plain_newlines(std::string_view source) {
  std::string result;
  for (size_t i = 0; i < source.size(); ++i) {
    if (source.substr(i, 2) != "\r\n") result += source[i] == '\r' ? '\n' : source[i];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() && {
    while (!rest_.empty()) {
      size_t start = rest_.find('{');
      while (start != std::string_view::npos && !opens_tag(start)) {
        start = rest_.find('{', start + 1);
      }
      const char tag = text_before_tag(start);
      if (tag == '#') {
        comment();
      } else if (tag == '{') {
        code("{{", "}}");
      } else if (tag == '%' && !raw()) {
        code("{%", "%}");
      }
    }
    emit(Token::Kind::end, "");
    return std::move(tokens_);
  }

 private:
  int line() {
    const size_t position = source_.size() - rest_.size();
    for (; counted_ < position; ++counted_) line_ += source_[counted_] == '\n' ? 1 : 0;
    return line_;
  }

  void emit(Token::Kind kind, std::string_view text) {
    tokens_.push_back({kind, line(), std::string(text)});
  }

  bool opens_tag(size_t position) const {
    std::string_view next = rest_.substr(position + 1);
    return take_one_of(next, "{%#") != 0;
  }

  /// Emits the text up to the tag at `start`, passes the tag's opening, and returns its second
  /// character, or 0 at the end of the source.
  char text_before_tag(size_t start) {
    std::string_view text = rest_.substr(0, start);
    std::string_view after = rest_.substr(text.size());
    take_prefix(after, "{");
    const char tag = take_one_of(after, "{%#");
    const char sign = take_one_of(after, "+-");
    if (sign == '-') {
      text = drop_trailing_spaces(text);
    } else if (sign == 0 && (tag == '%' || tag == '#')) {  // lstrip_blocks
      const size_t indent = text.rfind('\n') + 1;
      const size_t position = source_.size() - rest_.size() + indent;
      const bool starts_line = position == 0 || source_[position - 1] == '\n';
      if (starts_line && skip_spaces(text.substr(indent)).empty()) text = text.substr(0, indent);
    }
    if (!text.empty()) emit(Token::Kind::text, text);
    rest_ = after;
    return tag;
  }

  /// Removes `closing` from `text`, with its sign and the white space that it swallows.
  static bool take_closing(std::string_view& text, std::string_view closing) {
    const bool is_block = closing != "}}";
    std::string_view after = text;
    const char sign = take_one_of(after, is_block ? "+-" : "-");
    if (!take_prefix(after, closing)) return false;
    if (sign == 0 && is_block) take_prefix(after, "\n");  // trim_blocks
    text = sign == '-' ? skip_spaces(after) : after;
    return true;
  }

  void comment() {
    size_t end = rest_.find("#}");
    if (end == std::string_view::npos) fail_at(line(), "the comment is never closed");
    if (end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+')) --end;
    rest_.remove_prefix(end);
    take_closing(rest_, "#}");
  }

  /// Reads a `raw` block, if the tag that has just opened starts one.
  bool raw() {
    std::string_view after = skip_spaces(rest_);
    if (!take_prefix(after, "raw")) return false;
    after = skip_spaces(after);
    if (after.starts_with('+')) return false;
    // trim_blocks does not apply to this tag.
    if (!take_prefix(after, "%}") && !take_closing(after, "%}")) return false;
    rest_ = after;
    for (size_t end = 0; (end = rest_.find("{%", end)) != std::string_view::npos; ++end) {
      after = rest_.substr(end + 2);
      take_one_of(after, "+-");
      after = skip_spaces(after);
      if (!take_prefix(after, "endraw")) continue;
      after = skip_spaces(after);
      if (!take_closing(after, "%}")) continue;
      text_before_tag(end);
      rest_ = after;
      return true;
    }
    fail_at(line(), "'raw' is never closed");
  }

  void code(std::string_view opening, std::string_view closing) {
    emit(Token::Kind::symbol, opening);
    const int first_line = line();
    int braces = 0;  // Within a dict, "}}" is two braces.
    while (!(rest_ = skip_spaces(rest_)).empty()) {
      const int here = line();
      if (braces == 0 && take_closing(rest_, closing)) {
        tokens_.push_back({Token::Kind::symbol, here, std::string(closing)});
        return;
      }
      const char first = rest_[0];
      if (first == '{') ++braces;
      if (first == '}') --braces;
      if (first == '"' || first == '\'') {
        string();
      } else if (first >= '0' && first <= '9') {
        number();
      } else {
        name_or_symbol();
      }
    }
    fail_at(first_line, fmt::format("'{}' is never closed", opening));
  }

  void name_or_symbol() {
    size_t length = std::ranges::find_if_not(rest_, is_name_character) - rest_.begin();
    const Token::Kind kind = length > 0 ? Token::Kind::name : Token::Kind::symbol;
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(pair)) length = 2;
    }
    if (length == 0) length = first_character(rest_).bytes;  // The parser refuses an unknown one.
    emit(kind, rest_.substr(0, length));
    rest_.remove_prefix(length);
  }

  /// Adds a fraction or an exponent to `digits`, if digits follow its mark.
  bool real_part(std::string_view marks, std::string_view signs, std::string& digits) {
    std::string_view after = rest_;
    std::string part(1, take_one_of(after, marks));
    if (part[0] == 0) return false;
    if (const char sign = take_one_of(after, signs)) part += sign;
    if (!take_digits(after, decimal_digits, part)) return false;
    digits += part;
    rest_ = after;
    return true;
  }

  void number() {
    const bool is_index = source_[source_.size() - rest_.size() - 1] == '.';  // As in `rows.0.1`.
    int base = 10;
    if (take_prefix(rest_, "0x") || take_prefix(rest_, "0X")) base = 16;
    if (base == 10 && (take_prefix(rest_, "0o") || take_prefix(rest_, "0O"))) base = 8;
    if (base == 10 && (take_prefix(rest_, "0b") || take_prefix(rest_, "0B"))) base = 2;
    std::string digits;
    take_digits(rest_, base == 16 ? "0123456789abcdefABCDEF" : decimal_digits, digits);
    const bool may_be_real = base == 10 && !is_index;
    const bool fraction = may_be_real && real_part(".", "", digits);
    const bool exponent = may_be_real && real_part("eE", "+-", digits);

    const char* end = digits.data() + digits.size();
    double real = 0;
    int64_t integer = 0;
    const auto [stop, error] = fraction || exponent
                                   ? std::from_chars(digits.data(), end, real)
                                   : std::from_chars(digits.data(), end, integer, base);
    if (error != std::errc() || stop != end || (base == 10 && integer != 0 && digits[0] == '0')) {
      fail_at(line(), fmt::format("the number {} is malformed or too large", abridged(digits)));
    }
    emit(Token::Kind::number, digits);
    tokens_.back().number = fraction || exponent ? Value::real(real) : Value::integer(integer);
  }

  void string() {
    emit(Token::Kind::string, "");
    Token& token = tokens_.back();
    const char quote = take_one_of(rest_, "'\"");
    while (!take_prefix(rest_, {&quote, 1})) {
      if (rest_.size() < 2) fail_at(token.line, "the string is never closed");
      if (take_prefix(rest_, "\\")) {
        escape(token.text);
      } else {
        token.text += std::exchange(rest_, rest_.substr(1))[0];
      }
    }
  }

  void escape(std::string& text) {
    constexpr std::string_view letters = "\\'\"abfnrtv";
    constexpr std::string_view meanings = "\\'\"\a\b\f\n\r\t\v";
    if (const char letter = take_one_of(rest_, letters)) {
      text += meanings[letters.find(letter)];
    } else if (const char mark = take_one_of(rest_, "xuU")) {
      const std::string_view digits = rest_.substr(0, 2 << std::string_view("xuU").find(mark));
      uint32_t code = 0;
      const char* stop = std::from_chars(digits.begin(), digits.end(), code, 16).ptr;
      if (stop != digits.end() || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
        fail_at(line(), fmt::format("the escape \\{} gives no valid character", mark));
      }
      append_character(static_cast<int32_t>(code), text);
      rest_.remove_prefix(digits.size());
    } else if (rest_[0] >= '0' && rest_[0] <= '7') {
      int32_t code = 0;
      const std::string_view digits = rest_.substr(0, 3);
      const char* stop = std::from_chars(digits.begin(), digits.end(), code, 8).ptr;
      append_character(code, text);
      rest_.remove_prefix(stop - digits.begin());
    } else if (rest_[0] == 'N' || first_character(rest_).bytes > 1) {
      fail_at(line(), "a backslash before N or a non-ASCII character is not supported");
    } else if (!take_prefix(rest_, "\n")) {
      text += '\\';
    }
  }

  std::string_view source_;
  std::string_view rest_;
  std::vector<Token> tokens_;
  size_t counted_ = 0;  ///< The bytes whose line breaks `line_` includes.
  int line_ = 1;
};

}  // namespace

void fail_at(int line, std::string_view message) { throw InputError("line {}: {}", line, message); }

std::vector<Token> tokenize(std::string_view source) {
  if (source.size() > max_source_bytes) {
    fail_at(1, fmt::format("the template is longer than {} bytes", max_source_bytes));
  }
  const std::string plain = with_plain_newlines(source);
  if (const size_t valid = valid_length(plain); valid < plain.size()) {
    const auto breaks = std::ranges::count(std::string_view(plain).substr(0, valid), '\n');
    fail_at(static_cast<int>(breaks) + 1, "the template is not valid UTF-8");
  }
  return Lexer(plain).run();
}

}  // namespace troupe::lm::jinja
