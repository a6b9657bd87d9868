// Parsing one JSON value within the limits of a record.

#include <algorithm>
#include <vector>

#include "rows/readers.hpp"
#include "text/json.hpp"
#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

/// Checks each limit before it builds what would break it, which `Row::parse` cannot do.
class RowBuilder final : public Row::json_sax_t {
 public:
  explicit RowBuilder(Row& root) : slot_(&root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string&) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(Row::binary_t&) override { return false; }
  bool start_object(size_t) override { return enter(Row::object()); }
  bool start_array(size_t) override { return enter(Row::array()); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(std::string& name) override {
    Row& object = *open_.back();
    const size_t keys = object.size();
    if (keys == max_row_keys) throw InputError("it has an object of over {} keys", max_row_keys);
    slot_ = &object[name];
    if (object.size() == keys) throw InputError("it has the key {} twice", excerpt(name));
    return true;
  }

  bool parse_error(size_t bytes_read, const std::string&, const Row::exception& error) override {
    // "[json.exception.parse_error.101] parse error at line 1, column 2: the cause"
    const std::string_view message = error.what();
    const bool has_position = message.starts_with("[json.exception.parse_error");
    error_cause = message.substr(message.find(has_position ? ": " : "] ") + 2, 200);
    error_offset = bytes_read - 1;
    return false;
  }

  std::string error_cause;
  size_t error_offset = 0;

 private:
  bool add(Row value) {
    if (!open_.empty() && open_.back()->is_array()) slot_ = &open_.back()->emplace_back();
    *slot_ = std::move(value);
    return true;
  }

  bool enter(Row container) {
    if (open_.size() == max_json_depth) {
      throw InputError("it nests more than {} deep", max_json_depth);
    }
    add(std::move(container));
    open_.push_back(slot_);
    return true;
  }

  bool leave() {
    open_.pop_back();
    return true;
  }

  std::vector<Row*> open_;  // The objects and lists that have begun and not ended.
  Row* slot_;               // Where the next value goes, unless it joins a list.
};

/// Names the usual mistakes of people who type JSON, or print it from Python. Empty for any other
/// error.
std::string_view usual_slip(std::string_view before, std::string_view rest) {
  const auto starts = [&](std::initializer_list<std::string_view> texts) {
    return std::ranges::any_of(texts,
                               [&](std::string_view text) { return rest.starts_with(text); });
  };
  if (starts({"}", "]"}) && trim_right(before).ends_with(',')) {
    return "a comma comes before the closing bracket; remove it";
  }
  if (starts({"'", "\u201C", "\u201D"})) return R"(JSON's strings need plain double quotes, ")";
  if (starts({"True", "False", "None", "NaN"})) return "JSON's words are true, false and null";
  return starts({"//", "/*", "#"}) ? "a comment is inside the record; remove it" : "";
}

}  // namespace

Row parse_row_value(std::string_view text, TextPosition start, int64_t named_line) {
  if (text.size() > max_record_bytes) throw InputError("it is over {} bytes", max_record_bytes);
  Row value;
  RowBuilder builder(value);
  if (Row::sax_parse(text, &builder)) return value;

  const std::string_view before = text.substr(0, builder.error_offset);
  const int64_t line = start.line + std::ranges::count(before, '\n');
  const size_t column =
      line == start.line ? start.column + before.size() : before.size() - before.rfind('\n');
  const std::string_view slip = usual_slip(before, text.substr(before.size()));
  throw InputError("it is not valid JSON: parse error at {}column {}: {}",
                   line == named_line ? "" : fmt::format("line {}, ", line), column,
                   slip.empty() ? builder.error_cause : slip);
}

Row parse_row_value(std::string_view text) { return parse_row_value(text, {}, 1); }

}  // namespace troupe::lm
