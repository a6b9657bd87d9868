// The methods of Python's strings, lists and dicts that leave their object unchanged.

#include <algorithm>
#include <array>

#include <utf8proc.h>

#include "jinja/builtins.hpp"
#include "text/unicode.hpp"

namespace troupe::lm::jinja {
namespace {

constexpr size_t nowhere = std::string_view::npos;

enum class Side : uint8_t { left, right, both };
enum class Casing : uint8_t { lower, upper, capitalized, title };

bool is_python_space(int32_t code) {
  return (code >= 0x1C && code <= 0x1F) || kind_of(code) == CharacterKind::space;
}

bool in_category(int32_t code, std::string_view prefix) {
  return std::string_view(utf8proc_category_string(code)).starts_with(prefix);
}

/// `text` without the characters at one side, or both, for which `drops` holds.
std::string_view without(std::string_view text, Side side, const auto& drops) {
  for (Character c;
       side != Side::right && !text.empty() && drops((c = first_character(text)).code);) {
    text.remove_prefix(c.bytes);
  }
  for (Character c;
       side != Side::left && !text.empty() && drops((c = last_character(text)).code);) {
    text.remove_suffix(c.bytes);
  }
  return text;
}

bool is_charged_space(int32_t code) {
  spend(1);
  return is_python_space(code);
}

template <Side side>
Value strip_method(const Value& self, const Arguments& arguments) {
  if (!arguments[0].is_given()) return self.substring(without(self.text(), side, is_charged_space));
  const std::string_view characters = arguments[0].text();
  return self.substring(without(self.text(), side, [&](int32_t code) {
    std::string character;
    append_character(code, character);
    return search(characters, character) != nowhere;
  }));
}

template <Side side>
Value split_method(const Value& self, const Arguments& arguments) {
  constexpr bool backwards = side == Side::right;
  const bool on_spaces = !arguments[0].is_given();
  const std::string_view separator = on_spaces ? "" : arguments[0].text();
  if (!on_spaces && separator.empty()) throw InputError("the separator is empty");
  const int64_t limit = arguments[1].is(Type::absent) ? -1 : arguments[1].as_integer();
  const auto in_word = [](int32_t code) { return !is_charged_space(code); };

  Values parts;
  std::string_view rest = self.text();
  if (on_spaces) rest = without(rest, side, is_charged_space);
  while (std::ssize(parts) != limit && !rest.empty()) {
    size_t at =
        on_spaces ? without(rest, side, in_word).size() : search(rest, separator, backwards);
    if (at == nowhere) break;
    if (on_spaces && !backwards) at = rest.size() - at;
    const std::string_view before = rest.substr(0, at);
    const std::string_view after = rest.substr(at + separator.size());
    parts.push_back(self.substring(backwards ? after : before));
    rest = backwards ? before : after;
    if (on_spaces) rest = without(rest, side, is_charged_space);
  }
  if (!on_spaces || !rest.empty()) parts.push_back(self.substring(rest));
  if (backwards) std::ranges::reverse(parts);
  return Value::list(std::move(parts));
}

Value splitlines_method(const Value& self, const Arguments& arguments) {
  const bool keeps_ends = as_flag(arguments[0]);
  const auto in_line = [](int32_t code) {
    return std::u32string_view(U"\n\v\f\r\x1C\x1D\x1E\x85\u2028\u2029").find(code) == nowhere;
  };
  spend(self.text().size());
  Values lines;
  for (std::string_view rest = self.text(); !rest.empty();) {
    const std::string_view after = without(rest, Side::left, in_line);
    const size_t length = rest.size() - after.size();
    const size_t ending = after.starts_with("\r\n") ? 2 : offset_of(after, 1);
    lines.push_back(self.substring(rest.substr(0, keeps_ends ? length + ending : length)));
    rest = after.substr(ending);
  }
  return Value::list(std::move(lines));
}

template <Side side>
Value partition_method(const Value& self, const Arguments& arguments) {
  const std::string_view text = self.text();
  size_t size = arguments[0].text().size();
  if (size == 0) throw InputError("the separator is empty");
  size_t at = search(text, arguments[0].text(), side == Side::right);
  if (at == nowhere) {
    at = side == Side::right ? 0 : text.size();
    size = 0;
  }
  return Value::container(
      Type::tuple, {self.substring(text.substr(0, at)), self.substring(text.substr(at, size)),
                    self.substring(text.substr(at + size))});
}

/// The part of `self` between the optional second and third arguments, which is where `find` and
/// its relatives look. It is absent if the bounds cross, so that not even "" is found there.
Value search_window(const Value& self, const Arguments& arguments) {
  Value window = get_slice(self, arguments[1], arguments[2], {});
  if (window.truthy() || !arguments[1].is_given()) return window;
  const Value head = get_slice(self, {}, arguments[2], {});
  const bool crossed = window.text().begin() > head.text().end();
  return crossed || arguments[1].as_integer() > self.length() ? Value() : window;
}

bool has_affix(const Value& self, const Value& affix, Side side) {
  spend_on_bytes(affix.text().size());
  return side == Side::left ? self.text().starts_with(affix.text())
                            : self.text().ends_with(affix.text());
}

template <Side side>
Value affix_method(const Value& self, const Arguments& arguments) {
  const Value window = search_window(self, arguments);
  const auto affixes =
      arguments[0].is(Type::tuple) ? arguments[0].elements() : std::span(&arguments[0], 1);
  return Value::boolean(std::ranges::any_of(affixes, [&](const Value& affix) {
    return has_affix(window.is_given() ? window : self, affix, side) && window.is_given();
  }));
}

template <Side side>
Value remove_affix_method(const Value& self, const Arguments& arguments) {
  if (!has_affix(self, arguments[0], side)) return self;
  const size_t size = arguments[0].text().size();
  return self.substring(
      self.text().substr(side == Side::left ? size : 0, self.text().size() - size));
}

template <Side side, bool must_exist>
Value find_text_method(const Value& self, const Arguments& arguments) {
  const Value window = search_window(self, arguments);
  const std::string_view part = arguments[0].text();
  const size_t at = window.is_given() ? search(window.text(), part, side == Side::right) : nowhere;
  if (at != nowhere) {
    return Value::integer(count_characters({self.text().begin(), window.text().begin() + at}));
  }
  if (must_exist) throw InputError("the string does not contain '{}'", abridged(part));
  return Value::integer(-1);
}

Value count_text_method(const Value& self, const Arguments& arguments) {
  const Value window = search_window(self, arguments);
  const bool is_empty = arguments[0].text().empty();
  if (!window.is_given()) return Value::integer(0);
  if (is_empty) return Value::integer(window.length() + 1);
  return Value::integer(split_method<Side::left>(window, {{arguments[0]}}).length() - 1);
}

Value replace_method(const Value& self, const Arguments& arguments) {
  const std::string_view old = arguments[0].text();
  const Value replacement = self.is_markup() ? escape_html(arguments[1]) : arguments[1];
  const std::string_view with = replacement.text();
  std::string_view rest = self.text();
  std::string out;
  const int64_t limit = arguments[2].is(Type::absent) ? -1 : arguments[2].as_integer();
  for (int64_t count = 0; count != limit; ++count) {
    // An empty string is found before each character, and once at the end.
    const bool advances = old.empty() && count > 0;
    const size_t at = advances ? offset_of(rest, 1) : search(rest, old);
    if (at == nowhere || (advances && rest.empty())) break;
    append(out, rest.substr(0, at));
    append(out, with);
    rest.remove_prefix(at + old.size());
  }
  if (rest.size() == self.text().size() && out.empty()) return self;
  append(out, rest);
  return Value::string(std::move(out)).with_markup(self.is_markup());
}

Value join_method(const Value& self, const Arguments& arguments) {
  const Value parts = arguments[0].iterated();
  std::string out;
  for (const Value& part : parts.elements()) {
    spend(1);
    if (&part != parts.elements().data()) append(out, self.text());
    append(out, (self.is_markup() ? escape_html(part) : part).text());
  }
  return Value::string(std::move(out)).with_markup(self.is_markup());
}

/// Whether `code` is in one of the `ranges`, each given by its first and last character.
bool in_ranges(int32_t code, std::u32string_view ranges) {
  for (size_t i = 0; i < ranges.size() && code >= static_cast<int32_t>(ranges[i]); i += 2) {
    if (code <= static_cast<int32_t>(ranges[i + 1])) return true;
  }
  return false;
}

// Letters such as ª and 🄰 have a case in Unicode, but neither a category nor a mapping to show it.
constexpr std::u32string_view other_capitals =
    U"\U0001F130\U0001F149\U0001F150\U0001F169\U0001F170\U0001F189";
constexpr std::u32string_view other_small_letters =
    U"\u00AA\u00AA\u00BA\u00BA\u02B0\u02B8\u02C0\u02C1\u02E0\u02E4\u037A\u037A\u1D2C\u1D6A"
    U"\u1D78\u1D78\u1D9B\u1DBF\u2071\u2071\u207F\u207F\u2090\u209C\u2C7C\u2C7D\uA69C\uA69D"
    U"\uA770\uA770\uA7F8\uA7F9\uAB5C\uAB5F\U00010780\U00010780\U00010783\U000107BA";

bool is_capital(int32_t code) {
  return in_category(code, "Lu") || in_ranges(code, other_capitals) ||
         (!in_category(code, "Lt") && utf8proc_tolower(code) != code);
}

bool is_small(int32_t code) {
  return in_category(code, "Ll") || in_ranges(code, other_small_letters) ||
         (!in_category(code, "Lt") && utf8proc_toupper(code) != code);
}

bool is_cased(int32_t code) {
  return is_capital(code) || is_small(code) || in_category(code, "Lt");
}

/// Whether a sigma between these two texts ends a word, where it has a different lower-case form.
bool sigma_is_final(std::string_view before, std::string_view after) {
  constexpr std::u32string_view within_words =
      U"'.:\u00B7\u0387\u055F\u05F4\u2018\u2019\u2024\u2027\uFE13\uFE52\uFE55\uFF07\uFF0E\uFF1A";
  const auto is_ignored = [&](int32_t code) {
    spend(1);
    return std::ranges::any_of(std::array{"Mn", "Me", "Cf", "Lm", "Sk"},
                               [&](const char* name) { return in_category(code, name); }) ||
           std::u32string_view(within_words).find(code) != nowhere;
  };
  return is_cased(last_character(without(before, Side::right, is_ignored)).code) &&
         !is_cased(first_character(without(after, Side::left, is_ignored)).code);
}

void append_capital(int32_t code, bool title, std::string& out) {
  // A letter with no capital of its own, such as ß, takes those of the letters that it folds to.
  std::array<int32_t, 4> folded{};
  const auto count =
      utf8proc_decompose_char(code, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  if (count == 1 || in_category(code, "Lu")) {
    append_character(title ? utf8proc_totitle(code) : utf8proc_toupper(code), out);
    return;
  }
  if (title) throw InputError("the title case of U+{:04X} is not supported", code);
  for (const int32_t part : std::span(folded).first(count)) {
    append_character(utf8proc_toupper(part), out);
  }
}

template <Casing casing>
Value case_method(const Value& self, const Arguments&) {
  const std::string_view text = self.text();
  spend(text.size());
  std::string out;
  bool starts_word = casing != Casing::lower;
  for (size_t i = 0; i < text.size();) {
    const auto [code, bytes] = first_character(text.substr(i));
    if (casing == Casing::upper || starts_word) {
      append_capital(code, casing != Casing::upper, out);
    } else if (code == U'Σ' && sigma_is_final(text.substr(0, i), text.substr(i + bytes))) {
      out += "ς";
    } else {
      append_character(utf8proc_tolower(code), out);
      if (code == U'İ') out += "\u0307";
    }
    starts_word = casing == Casing::title && !is_cased(code);
    i += bytes;
  }
  return Value::string(std::move(out)).with_markup(self.is_markup());
}

bool is_letter(int32_t code) { return in_category(code, "L"); }
bool is_alphanumeric(int32_t code) { return is_letter(code) || in_category(code, "N"); }
bool is_decimal(int32_t code) { return in_category(code, "Nd"); }

bool is_python_digit(int32_t code) {
  // Some of these count, such as ², and some do not, such as ½. utf8proc cannot tell which.
  if (in_category(code, "No")) throw InputError("isdigit of U+{:04X} is not supported", code);
  return is_decimal(code);
}

template <bool (*holds)(int32_t)>
Value all_characters_method(const Value& self, const Arguments&) {
  spend(self.text().size());
  return Value::boolean(self.truthy() && without(self.text(), Side::left, holds).empty());
}

/// Whether `self` has characters with a case, and `holds` for them all.
template <bool (*holds)(int32_t)>
Value all_cased_method(const Value& self, const Arguments&) {
  spend(self.text().size());
  bool any = false;
  const std::string_view rest = without(self.text(), Side::left, [&](int32_t code) {
    any = any || holds(code);
    return holds(code) || !is_cased(code);
  });
  return Value::boolean(any && rest.empty());
}

Value get_method(const Value& self, const Arguments& arguments) {
  check_hashable(arguments[0]);
  if (const Value* found = find_entry(self.elements(), arguments[0])) return *found;
  return arguments[1].is(Type::absent) ? Value::none() : arguments[1];
}

template <Type view>
Value view_method(const Value& self, const Arguments&) {
  return view_of(self, view);
}

Value copy_method(const Value& self, const Arguments&) {
  return Value::container(self.type(), {self.elements().begin(), self.elements().end()});
}

Value count_elements_method(const Value& self, const Arguments& arguments) {
  return Value::integer(std::ranges::count_if(
      self.elements(), [&](const Value& x) { return equal(x, arguments[0]); }));
}

Value index_method(const Value& self, const Arguments& arguments) {
  for (int64_t i = 0; i < self.length(); ++i) {
    if (equal(self.elements()[i], arguments[0])) return Value::integer(i);
  }
  throw InputError("the {} does not contain the value", self.type_name());
}

constexpr auto string_methods = std::to_array<Builtin>({
    {"split", "sep? maxsplit?", split_method<Side::left>},
    {"rsplit", "sep? maxsplit?", split_method<Side::right>},
    {"splitlines", "keepends?", splitlines_method},
    {"strip", "_?", strip_method<Side::both>},
    {"lstrip", "_?", strip_method<Side::left>},
    {"rstrip", "_?", strip_method<Side::right>},
    {"startswith", "_ _? _?", affix_method<Side::left>},
    {"endswith", "_ _? _?", affix_method<Side::right>},
    {"removeprefix", "_", remove_affix_method<Side::left>},
    {"removesuffix", "_", remove_affix_method<Side::right>},
    {"partition", "_", partition_method<Side::left>},
    {"rpartition", "_", partition_method<Side::right>},
    {"find", "_ _? _?", find_text_method<Side::left, false>},
    {"rfind", "_ _? _?", find_text_method<Side::right, false>},
    {"index", "_ _? _?", find_text_method<Side::left, true>},
    {"rindex", "_ _? _?", find_text_method<Side::right, true>},
    {"count", "_ _? _?", count_text_method},
    {"replace", "_ _ _?", replace_method},
    {"join", "_", join_method},
    {"format", "*", brace_format},
    {"lower", "", case_method<Casing::lower>},
    {"upper", "", case_method<Casing::upper>},
    {"capitalize", "", case_method<Casing::capitalized>},
    {"title", "", case_method<Casing::title>},
    {"isspace", "", all_characters_method<is_python_space>},
    {"isalpha", "", all_characters_method<is_letter>},
    {"isalnum", "", all_characters_method<is_alphanumeric>},
    {"isdecimal", "", all_characters_method<is_decimal>},
    {"isdigit", "", all_characters_method<is_python_digit>},
    {"islower", "", all_cased_method<is_small>},
    {"isupper", "", all_cased_method<is_capital>},
    // clang-format off
    {"casefold"}, {"center"}, {"encode"}, {"expandtabs"}, {"format_map"}, {"isascii"},
    {"isidentifier"}, {"isnumeric"}, {"isprintable"}, {"istitle"}, {"ljust"}, {"maketrans"},
    {"rjust"}, {"swapcase"}, {"translate"}, {"zfill"},
    // clang-format on
});

constexpr auto dict_methods = std::to_array<Builtin>({
    {"get", "_ _?", get_method},
    {"items", "", view_method<Type::dict_items>},
    {"keys", "", view_method<Type::dict_keys>},
    {"values", "", view_method<Type::dict_values>},
    {"copy", "", copy_method},
    {"fromkeys"},
});

/// Tuples have only the first two.
constexpr auto list_methods = std::to_array<Builtin>({
    {"count", "_", count_elements_method},
    {"index", "_", index_method},
    {"copy", "", copy_method},
});

}  // namespace

const Builtin* find_method(Type type, std::string_view name) {
  if (type == Type::dict) return find_builtin(dict_methods, name);
  if (type == Type::string) return find_builtin(string_methods, name);
  if (type == Type::list) return find_builtin(list_methods, name);
  return type == Type::tuple ? find_builtin(std::span(list_methods).first(2), name) : nullptr;
}

Value call_method(const Value& self, std::string_view name, Values positional) {
  const Builtin* method = find_method(self.type(), name);
  if (method == nullptr) self.refuse(fmt::format("asked for '{}'", name));
  return method->function(self, {std::move(positional)});
}

std::string_view skip_spaces(std::string_view text) {
  return without(text, Side::left, is_python_space);
}

std::string_view drop_trailing_spaces(std::string_view text) {
  return without(text, Side::right, is_python_space);
}

}  // namespace troupe::lm::jinja
