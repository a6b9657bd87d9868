// Values as text: Python's str, repr and json.dumps, and its two kinds of format string.

#include <algorithm>
#include <charconv>
#include <cmath>

#include <utf8proc.h>

#include "jinja/builtins.hpp"
#include "text/unicode.hpp"

namespace troupe::lm::jinja {
namespace {

/// The shortest digits that read back exactly. fmt turns to exponents where Python does.
std::string real_repr(double number) {
  std::string text = fmt::format("{}", number);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

/// Appends `text`, with `escape(code)` in place of each character for which that is not empty.
void append_escaped(std::string& out, std::string_view text, const auto& escape) {
  spend(text.size() / 2);
  size_t copied = 0;
  for (size_t i = 0; i < text.size();) {
    const Character c = static_cast<uint8_t>(text[i]) < 0x80 ? Character{text[i], 1}
                                                             : first_character(text.substr(i));
    if (const std::string replacement = escape(c.code); !replacement.empty()) {
      append(out, text.substr(copied, i - copied));
      append(out, replacement);
      copied = i + c.bytes;
    }
    i += c.bytes;
  }
  append(out, text.substr(copied));
}

/// The escapes that Python and JSON have in common.
std::string short_escape(int32_t code, char quote) {
  if (code == quote || code == '\\') return {'\\', static_cast<char>(code)};
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  return code == '\t' ? "\\t" : "";
}

void append_string_repr(std::string& out, std::string_view text) {
  const bool prefers_double =
      text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  const char quote = prefers_double ? '"' : '\'';
  out += quote;
  append_escaped(out, text, [&](int32_t code) {
    std::string escape = short_escape(code, quote);
    const char category = utf8proc_category_string(code)[0];
    if (!escape.empty() || code == ' ' || (category != 'C' && category != 'Z')) return escape;
    if (code < 0x100) return fmt::format("\\x{:02x}", code);
    return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
  out += quote;
}

void append_repr(std::string& out, const Value& value);

void append_elements(std::string& out, const Value& value, std::string_view brackets) {
  const auto elements = value.elements();
  out += brackets[0];
  for (size_t i = 0; i < elements.size(); ++i) {
    if (i > 0) out += value.is(Type::dict) && i % 2 == 1 ? ": " : ", ";
    append_repr(out, elements[i]);
  }
  if (value.is(Type::tuple) && elements.size() == 1) out += ',';
  append(out, brackets.substr(1));
}

void append_repr(std::string& out, const Value& value) {
  spend(1);
  switch (value.type()) {
    case Type::undefined:
      append(out, "Undefined");
      break;
    case Type::none:
      append(out, "None");
      break;
    case Type::boolean:
      append(out, value.truthy() ? "True" : "False");
      break;
    case Type::integer:
      append(out, std::to_string(value.as_integer()));
      break;
    case Type::real:
      append(out, real_repr(value.as_real()));
      break;
    case Type::string:
      if (value.is_markup()) out += "Markup(";
      append_string_repr(out, value.text());
      append(out, value.is_markup() ? ")" : "");
      break;
    case Type::list:
      append_elements(out, value, "[]");
      break;
    case Type::tuple:
      append_elements(out, value, "()");
      break;
    case Type::dict:
      append_elements(out, value, "{}");
      break;
    default:
      if (!value.is_view()) value.refuse("printed");
      out.append(value.type_name()) += '(';
      append_elements(out, value, "[])");
  }
}

Value to_repr(const Value& value) {
  std::string text;
  append_repr(text, value);
  return Value::string(std::move(text));
}

struct JsonWriter {
  bool ensure_ascii = false;
  bool sort_keys = false;
  Value indent;  ///< A string, or absent to keep to one line.
  Value comma;
  Value colon;
  std::string out;

  void write(const Value& value, int depth) {
    if (value.is(Type::string)) {
      write_string(value.text());
    } else if (value.is(Type::none)) {
      append(out, "null");
    } else if (value.is(Type::boolean)) {
      append(out, value.truthy() ? "true" : "false");
    } else if (value.is_number()) {
      append_repr(out, value);
    } else {
      write_container(value, depth);
    }
  }

  void write_container(const Value& value, int depth) {
    const bool is_dict = value.is(Type::dict);
    if (!is_dict && !value.is(Type::list) && !value.is(Type::tuple)) {
      value.refuse("written as JSON");
    }
    const Value members = is_dict ? view_of(value, Type::dict_items) : value;
    Values ordered(members.elements().begin(), members.elements().end());
    if (is_dict && sort_keys) sort_by_first(ordered);
    out += is_dict ? '{' : '[';
    for (const Value& member : ordered) {
      if (&member != ordered.data()) append(out, comma.text());
      break_line(depth + 1);
      if (is_dict) write_key(member.elements()[0]);
      write(is_dict ? member.elements()[1] : member, depth + 1);
    }
    if (!ordered.empty()) break_line(depth);
    append(out, is_dict ? "}" : "]");
  }

  void break_line(int depth) {
    if (!indent.is_given()) return;
    out += '\n';
    append(out, indent.text(), depth);
  }

  void write_key(const Value& key) {
    if (key.is(Type::tuple)) key.refuse("a key in JSON");
    const std::string_view quote = key.is(Type::string) ? "" : "\"";
    out += quote;
    write(key, 0);
    out += quote;
    append(out, colon.text());
  }

  void write_string(std::string_view text) {
    out += '"';
    append_escaped(out, text, [&](int32_t code) -> std::string {
      std::string escape = short_escape(code, '"');
      if (!escape.empty() || (code >= ' ' && (code < 0x7F || !ensure_ascii))) return escape;
      if (code == '\b') return "\\b";
      if (code == '\f') return "\\f";
      if (code < 0x10000) return fmt::format("\\u{:04x}", code);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
    });
    out += '"';
  }
};

/// How to lay one value out. Both kinds of format string come down to this.
struct FieldFormat {
  char fill = ' ';
  char align = 0;  ///< '<', '>', '^', or '=' to fill between the sign and the digits.
  char sign = 0;
  int64_t width = 0;
  int64_t precision = -1;
  char type = 's';
};

/// Reads a format string from left to right.
struct FormatReader {
  std::string_view rest;

  char take(std::string_view choices) {
    if (rest.empty() || choices.find(rest[0]) == std::string_view::npos) return 0;
    return std::exchange(rest, rest.substr(1))[0];
  }

  /// Stops before any of `marks`, or at the end.
  std::string_view until(std::string_view marks) {
    const std::string_view taken = rest.substr(0, rest.find_first_of(marks));
    rest.remove_prefix(taken.size());
    return taken;
  }

  int64_t number() {
    int64_t value = 0;
    while (const char digit = take("0123456789")) {
      value = std::min<int64_t>(value * 10 + (digit - '0'), INT32_MAX);
    }
    return value;
  }
};

std::string number_digits(const Value& value, const FieldFormat& format) {
  if (std::string_view("dxXo").find(format.type) == std::string_view::npos) {
    if (format.precision > 100) throw InputError("a precision above 100 is not supported");
    const int64_t precision = format.precision < 0 ? 6 : format.precision;
    std::array<char, 512> digits{};
    auto style = format.type == 'f' ? std::chars_format::fixed : std::chars_format::general;
    if (format.type == 'e') style = std::chars_format::scientific;
    spend(precision);
    return {digits.data(), std::to_chars(digits.begin(), digits.end(), value.as_real(), style,
                                         static_cast<int>(precision))
                               .ptr};
  }
  if (format.precision >= 0) throw InputError("a precision for an integer is not supported");
  return fmt::format(fmt::runtime(std::string{'{', ':', format.type, '}'}), value.as_integer());
}

void append_field(std::string& out, const Value& value, const FieldFormat& format) {
  std::string text(format.type == 's' ? value.text() : number_digits(value, format));
  spend_on_bytes(text.size());
  if (format.type == 's' && format.precision >= 0) text.resize(offset_of(text, format.precision));
  if (format.type != 's' && format.sign != 0 && text[0] != '-') text.insert(0, 1, format.sign);
  const int64_t padding = std::max<int64_t>(format.width - count_characters(text), 0);
  const size_t sign = format.align == '=' && (text[0] == '-' || format.sign != 0) ? 1 : 0;
  int64_t before = format.align == '^' ? padding / 2 : padding;
  if (format.align == '<') before = 0;
  append(out, std::string_view(text).substr(0, sign));
  append(out, {&format.fill, 1}, before);
  append(out, std::string_view(text).substr(sign));
  append(out, {&format.fill, 1}, padding - before);
}

/// Formats `value` by what follows a '%'.
void append_percent_field(std::string& out, FormatReader& reader, Value value) {
  FieldFormat format{.align = '>'};
  bool zeros = false;
  while (const char flag = reader.take("-+ 0")) {
    if (flag == '-') format.align = '<';
    if (flag == '+' || (flag == ' ' && format.sign == 0)) format.sign = flag;
    zeros = zeros || flag == '0';
  }
  format.width = reader.number();
  if (reader.take(".") != 0) format.precision = reader.number();
  const char type = reader.take("srdixXoefg");
  if (type == 0) throw InputError("the format '%{}' is not supported", abridged(reader.rest));
  if (type == 's' || type == 'r') {
    append_field(out, type == 's' ? to_string(value) : to_repr(value), format);
    return;
  }
  format.type = type == 'i' ? 'd' : type;
  if (format.type == 'd' && value.is(Type::real)) value = (*find_filter("int"))(value, {});
  if (zeros && format.align == '>') {
    format.fill = '0';
    format.align = '=';
  }
  append_field(out, value, format);
}

/// Formats `value` by what follows the ':' in braces.
void append_brace_field(std::string& out, std::string_view specification, const Value& value) {
  if (specification.empty()) {
    append(out, to_string(value).text());
    return;
  }
  FormatReader reader{specification};
  FieldFormat format;
  const bool has_fill = specification.find_first_of("<>^", 1) == 1 && specification[0] != '{';
  if (has_fill) format.fill = reader.take(specification);
  format.align = reader.take("<>^");
  const bool is_text = value.is(Type::string);
  if (!is_text) format.sign = reader.take("+ ");
  if (reader.take("0") != 0 && !has_fill) {
    format.fill = '0';
    if (format.align == 0 && !is_text) format.align = '=';
  }
  if (format.align == 0) format.align = is_text ? '<' : '>';
  format.width = reader.number();
  if (reader.take(".") != 0) format.precision = reader.number();
  format.type = reader.take(is_text ? "s" : "dxXoefg");
  if (format.type == 0) format.type = is_text ? 's' : 'd';
  if (!reader.rest.empty()) {
    throw InputError("the format '{}' is not supported", abridged(specification));
  }
  append_field(out, value, format);
}

FormatReader read_format(const Value& format) {
  if (format.is_markup()) throw InputError("markup as a format string is not supported");
  spend(format.text().size());
  return {format.text()};
}

}  // namespace

Value to_string(const Value& value) {
  if (value.is(Type::string)) return value;
  return value.is(Type::undefined) ? Value::borrowed("") : to_repr(value);
}

Value to_json(const Value& value, const Arguments& arguments) {
  const Value& indent = arguments[1];
  JsonWriter writer{.ensure_ascii = arguments[0].truthy(),
                    .sort_keys = arguments[3].truthy(),
                    .indent = indent,
                    .comma = Value::borrowed(indent.is_given() ? "," : ", "),
                    .colon = Value::borrowed(": ")};
  if (indent.is_integral()) writer.indent = apply(Operator::multiply, Value::borrowed(" "), indent);
  if (indent.is_given() && !writer.indent.is(Type::string)) indent.refuse("used as an indent");
  if (arguments[2].is_given()) {
    const Value separators = arguments[2].iterated();
    if (separators.elements().size() != 2) throw InputError("tojson takes two separators");
    writer.comma = separators.elements()[0];
    writer.colon = separators.elements()[1];
    for (const Value& separator : separators.elements()) {
      if (!separator.is(Type::string)) separator.refuse("used as a separator");
    }
  }
  for (const Value& part : {writer.comma, writer.colon, writer.indent}) {
    if (part.is_markup()) throw InputError("markup as the punctuation of JSON is not supported");
  }
  writer.write(value, 0);
  return Value::string(std::move(writer.out));
}

Value escape_html(const Value& value) {
  if (value.is_markup()) return value;
  std::string out;
  append_escaped(out, to_string(value).text(), [](int32_t code) -> std::string {
    if (code == '"' || code == '\'') return fmt::format("&#{};", code);
    if (code == '<') return "&lt;";
    if (code == '>') return "&gt;";
    return code == '&' ? "&amp;" : "";
  });
  return Value::string(std::move(out)).with_markup(true);
}

Value percent_format(const Value& format, const Value& values) {
  FormatReader reader = read_format(format);
  std::span<const Value> unused =
      values.is(Type::tuple) ? values.elements() : std::span(&values, 1);
  std::string out;
  while (append(out, reader.until("%")), reader.take("%") != 0) {
    if (reader.take("%") != 0) {
      append(out, "%");
    } else if (values.is(Type::dict) && reader.take("(") != 0) {
      const Value key = format.substring(reader.until("()"));
      const Value* found = find_entry(values.elements(), key);
      if (found == nullptr || reader.take(")") == 0) Value::undefined(key).refuse("formatted");
      append_percent_field(out, reader, *found);
      unused = {};
    } else {
      if (unused.empty()) throw InputError("the format string has too few arguments");
      append_percent_field(out, reader, unused[0]);
      unused = unused.subspan(1);
    }
  }
  // Python lets a value go unused if it could have been indexed by name.
  const bool is_indexable =
      values.is(Type::dict) || values.is(Type::list) || values.is(Type::undefined);
  if (!unused.empty() && !is_indexable) {
    throw InputError("the format string has too many arguments");
  }
  return Value::string(std::move(out));
}

Value brace_format(const Value& format, const Arguments& arguments) {
  FormatReader reader = read_format(format);
  std::string out;
  size_t automatic = 0;
  bool numbered = false;
  while (append(out, reader.until("{}")), !reader.rest.empty()) {
    const char brace = reader.take("{}");
    if (reader.take({&brace, 1}) != 0) {
      append(out, {&brace, 1});
      continue;
    }
    const std::string_view name = reader.until("!:}.[{");
    FormatReader digits{name};
    const size_t index = name.empty() ? automatic++ : digits.number();
    numbered = numbered || (!name.empty() && digits.rest.empty());
    const Value* found = digits.rest.empty()
                             ? &arguments[index]
                             : find_entry(arguments.keywords, format.substring(name));
    const char conversion = reader.take("!") != 0 ? reader.take("rs") : ' ';
    const std::string_view specification = reader.take(":") != 0 ? reader.until("}") : "";
    if (brace == '}' || conversion == 0 || reader.take("}") == 0 || (numbered && automatic > 0)) {
      throw InputError("the format string '{}' is not supported", abridged(format.text()));
    }
    if (found == nullptr || found->is(Type::absent)) {
      throw InputError("the format string has no argument for '{{{}}}'", abridged(name));
    }
    Value value = *found;
    if (conversion != ' ') value = conversion == 'r' ? to_repr(value) : to_string(value);
    append_brace_field(out, specification, value);
  }
  return Value::string(std::move(out));
}

std::string_view abridged(std::string_view text) {
  return text.substr(0, character_start(text, 60));
}

}  // namespace troupe::lm::jinja
