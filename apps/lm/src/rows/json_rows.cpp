// Reading JSON Lines, a JSON array, and indented objects. This file only finds where each record
// ends, so that one record at a time is in memory. Judging the syntax is left to the parser.

#include <algorithm>

#include "rows/readers.hpp"
#include "text/json.hpp"
#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

constexpr std::string_view json_blanks = " \t\n";

bool starts_as_comment(std::string_view text) {
  return text.starts_with("//") || text.starts_with('#');
}

/// Follows JSON's strings and brackets, a byte at a time.
class BracketCounter {
 public:
  /// Whether `c` cannot belong to the value so far, because a string or an object was left open.
  /// Stopping there keeps one broken line from swallowing the records after it.
  bool is_cut_off_by(char c) const {
    if (in_string_) return c == '\n';
    return c == '{' && last_ != '[' && last_ != ',' && last_ != ':';
  }

  void add(char c) {
    if (std::exchange(escaped_, false)) return;
    if (c == '"') in_string_ = !in_string_;
    if (in_string_) {
      escaped_ = c == '\\';
      return;
    }
    if (c == '{' || c == '[') ++depth_;
    if (c == '}' || c == ']') --depth_;
    if (c != ' ' && c != '\t' && c != '\n') last_ = c;
  }

  bool is_balanced() const { return depth_ == 0; }

 private:
  int64_t depth_ = 0;
  char last_ = ',';  // The last byte outside strings that is not blank.
  bool in_string_ = false;
  bool escaped_ = false;
};

/// A position in a JSON file.
class JsonCursor {
 public:
  static constexpr char end = '\0';  // A `TextFile` has no NUL.

  explicit JsonCursor(const std::filesystem::path& path) : file_(path) {}

  TextPosition position() const { return position_; }

  /// Moves past blanks, comments and code fences, and returns the next byte.
  char skip_blanks() {
    // Files that were joined with `cat` keep their byte-order marks.
    constexpr std::string_view mark = "\uFEFF";
    while (peek() != end) {
      const std::string_view rest = look_ahead(code_fence.size());
      if (rest.starts_with(code_fence) || starts_as_comment(rest)) {
        skip_line();
        continue;
      }
      const auto [code, bytes] = first_character(rest);
      if (!rest.starts_with(mark) && kind_of(code) != CharacterKind::space) break;
      for (size_t i = 0; i < bytes; ++i) advance();
    }
    return peek();
  }

  /// Moves past `c`, if that comes next.
  bool skip(char c) {
    if (skip_blanks() != c) return false;
    advance();
    return true;
  }

  /// The object that starts here, or else the rest of the line. Stops one byte over the limit.
  std::string take_record() {
    const bool is_object = peek() == '{';
    std::string text;
    BracketCounter brackets;
    for (char c = peek(); c != end && text.size() <= max_record_bytes; c = peek()) {
      if (is_object ? brackets.is_cut_off_by(c) : c == '\n') break;
      text += c;
      advance();
      brackets.add(c);
      if (is_object && brackets.is_balanced()) break;
    }
    if (text.size() <= max_record_bytes) text.erase(text.find_last_not_of(json_blanks) + 1);
    return text;
  }

 private:
  /// The text from here on, which has at least `bytes` unless the file ends first.
  std::string_view look_ahead(size_t bytes) {
    while (piece_.size() - offset_ < bytes) {
      piece_.erase(0, std::exchange(offset_, 0));
      if (!file_.read(piece_)) break;
    }
    return std::string_view(piece_).substr(offset_);
  }

  char peek() { return offset_ < piece_.size() || !look_ahead(1).empty() ? piece_[offset_] : end; }

  /// Skips a comment or a code fence. A comment is skipped whole, since it may be a record that was
  /// commented out. Skipping a fence stops before any record on the same line.
  void skip_line() {
    const std::string_view stops = peek() == code_fence.front() ? "\n{[" : "\n";
    while (peek() != end && stops.find(peek()) == std::string_view::npos) advance();
  }

  void advance() {
    ++position_.column;
    if (piece_[offset_++] == '\n') position_ = {position_.line + 1, 1};
  }

  TextFile file_;
  std::string piece_;
  size_t offset_ = 0;
  TextPosition position_;
};

bool has_known_key(const Row& value, const IsKnownColumn& is_known) {
  return value.is_object() &&
         std::ranges::any_of(value.get_ref<const Row::object_t&>(),
                             [&](const auto& entry) { return is_known(entry.first); });
}

/// Refuses a wrapper such as {"data": [...]}. It is not unwrapped, since its other keys may be
/// splits, or bear on every record.
void refuse_wrapper(const Row& object, const IsKnownColumn& is_known) {
  if (has_known_key(object, is_known)) return;
  for (const auto& [key, value] : object.get_ref<const Row::object_t&>()) {
    if (!value.is_array() || value.empty() || !has_known_key(value.front(), is_known)) continue;
    throw InputError("the records are wrapped in the key {0}; take them out with jq -c '.{0}[]'",
                     excerpt(key));
  }
}

class JsonRowReader {
 public:
  JsonRowReader(const std::filesystem::path& path, const IsKnownColumn& is_known,
                const TakeRow& take)
      : path_(path), is_known_(is_known), take_(take), cursor_(path) {}

  void read() {
    if (cursor_.skip('[')) {
      read_array();
    } else {
      read_objects();
    }
  }

 private:
  void read_objects() {
    for (bool is_first = true; cursor_.skip_blanks() != JsonCursor::end; is_first = false) {
      if (cursor_.skip('[') || cursor_.skip(',')) {
        fail("JSON Lines has one whole object on each line, with no brackets or commas around it");
      }
      const TextPosition start = cursor_.position();
      const std::string text = cursor_.take_record();
      const bool is_oversized = text.size() > max_record_bytes;
      const bool may_be_wrapper =
          is_first && (is_oversized || cursor_.skip_blanks() == JsonCursor::end);
      const std::string place = fmt::format("line {}", start.line);
      at_place(path_, place, [&] {
        if (may_be_wrapper && is_oversized) {
          throw InputError(
              "it is over {} bytes; if it wraps the records, as {{\"data\": [...]}} does, take "
              "them out with jq -c '.data[]'",
              max_record_bytes);
        }
        Row row = parse_row_value(text, start, start.line);
        if (!row.is_object()) throw InputError("it is not a JSON object");
        if (may_be_wrapper) refuse_wrapper(row, is_known_);
        take_(std::move(row), place);
      });
    }
  }

  void read_array() {
    for (int64_t count = 0; !cursor_.skip(']'); ++count) {
      const bool is_separated = count == 0 || cursor_.skip(',');
      const char next = cursor_.skip_blanks();
      if (next == JsonCursor::end) fail("the file ends before its array does, so it is truncated");
      if (!is_separated) fail(fmt::format("a comma or ] must follow record {}", count));
      if (next == ']') fail("a comma follows the last record; remove it");
      if (next != '{') {
        fail(
            fmt::format(R"(record {} is not a JSON object, such as {{"text": "..."}})", count + 1));
      }
      const TextPosition start = cursor_.position();
      const std::string text = cursor_.take_record();
      const std::string place = fmt::format("record {}", count + 1);
      at_place(path_, place, [&] { take_(parse_row_value(text, start, 0), place); });
    }
    if (cursor_.skip_blanks() != JsonCursor::end) {
      fail("more follows the array; a file has one array of records, or one object on each line");
    }
  }

  [[noreturn]] void fail(std::string_view cause) const {
    throw InputError("{}, line {}: {}", path_.string(), cursor_.position().line, cause);
  }

  const std::filesystem::path& path_;
  const IsKnownColumn& is_known_;
  const TakeRow& take_;
  JsonCursor cursor_;
};

}  // namespace

bool starts_as_json(std::string_view start) {
  const auto skip = [&](char c) {
    start = trim_left(start);
    if (!start.starts_with(c)) return false;
    start.remove_prefix(1);
    return true;
  };
  const auto skip_string = [&] {
    if (!skip('"')) return false;
    while (!start.empty() && start[0] != '"' && start[0] != '\n') {
      start.remove_prefix(start[0] == '\\' && start.size() > 1 ? 2 : 1);
    }
    return skip('"');
  };
  const auto skip_line = [&] {
    start = trim_left(start.substr(std::min(start.find('\n'), start.size())));
  };
  start = trim_left(start);
  // The fence is skipped before comments and not after, since a fence under a "# Heading" is part
  // of a document.
  if (start.starts_with(code_fence)) skip_line();
  while (starts_as_comment(start)) skip_line();
  bool in_array = false;
  while (skip('[')) in_array = true;
  if (skip('{')) return skip_string() && skip(':');
  return in_array && skip_string() && skip(',') && skip('"');
}

void read_json_rows(const std::filesystem::path& path, const IsKnownColumn& is_known,
                    const TakeRow& take) {
  JsonRowReader(path, is_known, take).read();
}

}  // namespace troupe::lm
