// Jinja2's filters, and the `tojson` of `transformers`.

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "jinja/builtins.hpp"

namespace troupe::lm::jinja {
namespace {

Value given_or(const Value& argument, const Value& fallback) {
  return argument.is(Type::absent) ? fallback : argument;
}

Value plain_string(const Value& value) { return to_string(value).with_markup(false); }
Value generator_of(Values elements) {
  return Value::container(Type::generator, std::move(elements));
}

Values elements_of(const Value& iterable) {
  const Value all = iterable.iterated();
  return {all.elements().begin(), all.elements().end()};
}

/// Follows an `attribute` argument such as "function.name" or "rows.0" from `value`.
Value follow_path(Value value, const Value& path, const Value& fallback = {}) {
  if (!path.is_given()) return value;
  const Value parts = path.is(Type::string) ? call_method(path, "split", {Value::borrowed(".")})
                                            : Value::list({path});
  for (const Value& part : parts.elements()) {
    // Python's generators read the attribute later, when it may have been set again.
    if (value.is(Type::namespace_)) value.refuse("read through a filter's 'attribute'");
    const bool is_index = part.is(Type::string) && call_method(part, "isdigit").truthy();
    value = get_item(value, is_index ? (*find_filter("int"))(part, {}) : part);
    if (value.is(Type::undefined) && fallback.is_given()) value = fallback;
  }
  return value;
}

Value sort_key(const Value& element, const Value& case_sensitive, const Value& path) {
  const Value key = follow_path(element, path);
  return key.is(Type::string) && !case_sensitive.truthy() ? call_method(key, "lower") : key;
}

/// Sorts pairs of a key and an element, and returns the elements. Ties keep their order.
Value sorted_elements(Values pairs, const Value& descending) {
  const bool reverses = as_flag(descending);
  if (reverses) std::ranges::reverse(pairs);
  sort_by_first(pairs);
  if (reverses) std::ranges::reverse(pairs);
  for (Value& pair : pairs) pair = Value(pair.elements()[1]);
  return Value::list(std::move(pairs));
}

Value sort_filter(const Value& self, const Arguments& arguments) {
  const Value& attribute = arguments[2];
  const Value paths = attribute.is(Type::string)
                          ? call_method(attribute, "split", {Value::borrowed(",")})
                          : Value::list({attribute});
  Values pairs;
  for (const Value& element : elements_of(self)) {
    Values keys;
    for (const Value& path : paths.elements()) {
      keys.push_back(sort_key(element, arguments[1], path));
    }
    pairs.push_back(Value::pair(Value::list(std::move(keys)), element));
  }
  return sorted_elements(std::move(pairs), arguments[0]);
}

Value dictsort_filter(const Value& self, const Arguments& arguments) {
  const std::string_view by = arguments[1].is(Type::absent) ? "key" : arguments[1].text();
  if (by != "key" && by != "value") throw InputError("dictsort sorts by 'key' or by 'value'");
  Values pairs = elements_of(call_method(self, "items"));
  for (Value& item : pairs) {
    item = Value::pair(sort_key(item.elements()[by == "key" ? 0 : 1], arguments[0], {}), item);
  }
  return sorted_elements(std::move(pairs), arguments[2]);
}

Value unique_filter(const Value& self, const Arguments& arguments) {
  Values seen;
  Values kept;
  for (const Value& element : elements_of(self)) {
    set_entry(seen, sort_key(element, arguments[0], arguments[1]), {});
    if (seen.size() > 2 * kept.size()) kept.push_back(element);
  }
  return generator_of(std::move(kept));
}

template <Operator better>
Value extreme_filter(const Value& self, const Arguments& arguments) {
  Value best = Value::undefined();
  Value best_key;
  for (const Value& element : elements_of(self)) {
    const Value key = sort_key(element, arguments[0], arguments[1]);
    if (!best_key.is(Type::absent) && !apply(better, key, best_key).truthy()) continue;
    best = element;
    best_key = key;
  }
  return best;
}

Value sum_filter(const Value& self, const Arguments& arguments) {
  Value total = given_or(arguments[1], Value::integer(0));
  if (total.is(Type::string)) total.refuse("summed");
  for (const Value& element : elements_of(self)) {
    total = apply(Operator::add, total, follow_path(element, arguments[0]));
  }
  return total;
}

/// Calls the filter or test that `arguments[index]` names, with the arguments after it.
Value call_named(const Builtin* (*find)(std::string_view), const Value& element,
                 const Arguments& arguments, int index) {
  const Builtin* builtin = find(arguments[index].text());
  if (builtin == nullptr) {
    throw InputError("there is no filter or test '{}'", abridged(arguments[index].text()));
  }
  // Each `map` in `map('map', 'map', ...)` is a level of recursion.
  if (arguments.positional.size() > max_value_depth) {
    throw InputError("a filter is given more than {} arguments", max_value_depth);
  }
  const auto& all = arguments.positional;
  return (*builtin)(element, {{all.begin() + index + 1, all.end()}, arguments.keywords});
}

Value map_attribute(const Value& self, const Arguments& arguments) {
  Values results = elements_of(self);
  for (Value& element : results) element = follow_path(element, arguments[0], arguments[1]);
  return generator_of(std::move(results));
}

Value map_filter(const Value& self, const Arguments& arguments) {
  if (!self.truthy()) return generator_of({});
  if (arguments.positional.empty()) {
    return Builtin{"map", "attribute default?", map_attribute}(self, arguments);
  }
  Values results = elements_of(self);
  for (Value& element : results) element = call_named(find_filter, element, arguments, 0);
  return generator_of(std::move(results));
}

template <bool keeps, bool by_attribute>
Value select_filter(const Value& self, const Arguments& arguments) {
  if (!self.truthy()) return generator_of({});
  constexpr int test = by_attribute ? 1 : 0;
  if (std::ssize(arguments.positional) < test) throw InputError("the attribute's name is missing");
  Values kept;
  for (const Value& element : elements_of(self)) {
    Value verdict = by_attribute ? follow_path(element, arguments[0]) : element;
    if (!arguments[test].is(Type::absent)) {
      verdict = call_named(find_test, verdict, arguments, test);
    }
    if (verdict.truthy() == keeps) kept.push_back(element);
  }
  return generator_of(std::move(kept));
}

Value join_filter(const Value& self, const Arguments& arguments) {
  Values parts = elements_of(self);
  for (Value& part : parts) part = to_string(follow_path(part, arguments[1]));
  const Value separator = plain_string(given_or(arguments[0], Value::borrowed("")));
  return call_method(separator, "join", {Value::list(std::move(parts))});
}

Value first_filter(const Value& self, const Arguments&) {
  if (self.is(Type::string)) return get_item(plain_string(self), Value::integer(0));
  const Value all = self.iterated();
  return all.elements().empty() ? Value::undefined() : all.elements().front();
}

Value last_filter(const Value& self, const Arguments&) {
  if (self.is(Type::string)) return get_item(self, Value::integer(-1));
  if (self.is(Type::generator)) self.refuse("read backwards");
  const Value all = self.iterated();
  return all.elements().empty() ? Value::undefined() : all.elements().back();
}

Value reverse_filter(const Value& self, const Arguments&) {
  if (self.is(Type::string)) return get_slice(self, {}, {}, Value::integer(-1));
  Values elements = elements_of(self);
  std::ranges::reverse(elements);
  return Value::container(self.is(Type::generator) ? Type::list : Type::generator,
                          std::move(elements));
}

Value items_filter(const Value& self, const Arguments&) {
  return generator_of(elements_of(self.is(Type::undefined) ? self : call_method(self, "items")));
}

Value default_filter(const Value& self, const Arguments& arguments) {
  const bool replaces = self.is(Type::undefined) || (arguments[1].truthy() && !self.truthy());
  return replaces ? given_or(arguments[0], Value::borrowed("")) : self;
}

Value replace_filter(const Value& self, const Arguments& arguments) {
  return call_method(plain_string(self), "replace",
                     {to_string(arguments[0]), to_string(arguments[1]),
                      arguments[2].is_given() ? arguments[2] : Value()});
}

Value format_filter(const Value& self, const Arguments& arguments) {
  if (arguments.keywords.empty()) {
    return percent_format(to_string(self), Value::container(Type::tuple, arguments.positional));
  }
  if (!arguments.positional.empty()) {
    throw InputError("format takes one kind of argument at a time");
  }
  return percent_format(to_string(self), Value::container(Type::dict, arguments.keywords));
}

Value indent_filter(const Value& self, const Arguments& arguments) {
  Value indent = given_or(arguments[0], Value::integer(4));
  if (!indent.is(Type::string)) indent = apply(Operator::multiply, Value::borrowed(" "), indent);
  if (indent.is_markup()) throw InputError("markup as an indent is not supported");
  const Value ended = apply(Operator::add, self, Value::borrowed("\n"));
  std::string out;
  bool first = true;
  for (const Value& line : elements_of(call_method(ended, "splitlines"))) {
    if (!first) append(out, "\n");
    if (first ? arguments[1].truthy() : line.truthy() || arguments[2].truthy()) {
      append(out, indent.text());
    }
    append(out, line.text());
    first = false;
  }
  return Value::string(std::move(out)).with_markup(self.is_markup());
}

/// Unlike `str.title`, this starts a word only after white space, a hyphen or a bracket.
Value title_filter(const Value& self, const Arguments&) {
  const Value text = plain_string(self);
  std::string out;
  std::string tail;
  bool in_word = false;
  const auto end_word = [&] {
    append(out, call_method(Value::string(std::exchange(tail, {})), "lower").text());
  };
  for (const Value& character : elements_of(text)) {
    const bool separates = skip_spaces(character.text()).empty() ||
                           character.text().find_first_of("-({[<") != std::string_view::npos;
    if (in_word && !separates) {
      tail += character.text();
    } else {
      end_word();
      append(out, call_method(character, "upper").text());
    }
    in_word = !separates;
  }
  end_word();
  return Value::string(std::move(out));
}

[[noreturn]] void refuse_number(std::string_view text) {
  throw InputError("reading '{}' as a number is not supported", abridged(text));
}

/// Python's `int(text)` or else its `float(text)`. The result is absent if `text` is no number.
Value parse_number(const Value& text, bool prefers_integer) {
  const Value stripped = call_method(text, "strip");
  std::string_view digits = stripped.text();
  spend(text.text().size());
  // Python also reads underscores and the digits of other scripts, and it takes these four control
  // characters for white space only if the text is not all ASCII.
  bool is_exotic = text.text().find_first_of("_\x1C\x1D\x1E\x1F") != std::string_view::npos;
  bool has_digit = false;
  for (const Value& character : elements_of(stripped)) {
    if (!call_method(character, "isdecimal").truthy()) continue;
    has_digit = true;
    is_exotic = is_exotic || character.text().size() > 1;
  }
  if (is_exotic && has_digit) refuse_number(digits);
  if (digits.starts_with('+') && !digits.starts_with("+-")) digits.remove_prefix(1);
  int64_t integer = 0;
  const auto as_integer = std::from_chars(digits.begin(), digits.end(), integer);
  if (prefers_integer && as_integer.ec == std::errc() && as_integer.ptr == digits.end()) {
    return Value::integer(integer);
  }
  double real = 0;
  const auto [stop, error] = std::from_chars(digits.begin(), digits.end(), real);
  if (error == std::errc::result_out_of_range) refuse_number(digits);
  return error == std::errc() && stop == digits.end() ? Value::real(real) : Value();
}

Value int_filter(const Value& self, const Arguments& arguments) {
  if (self.is(Type::undefined)) self.refuse("used as a number");
  if (!equal(given_or(arguments[1], Value::integer(10)), Value::integer(10))) {
    throw InputError("a base other than 10 is not supported");
  }
  const Value number = self.is(Type::string) ? parse_number(self, true) : self;
  if (number.is_integral()) return Value::integer(number.as_integer());
  if (!number.is_number()) return given_or(arguments[0], Value::integer(0));
  if (std::abs(number.as_real()) >= 0x1p63) {
    throw InputError("integers beyond 64 bits are not supported");
  }
  return Value::integer(static_cast<int64_t>(number.as_real()));
}

Value float_filter(const Value& self, const Arguments& arguments) {
  if (self.is(Type::undefined)) self.refuse("used as a number");
  const Value number = self.is(Type::string) ? parse_number(self, false) : self;
  return number.is_number() ? Value::real(number.as_real())
                            : given_or(arguments[0], Value::real(0));
}

Value abs_filter(const Value& self, const Arguments&) {
  return std::signbit(self.as_real()) ? negate(self) : negate(negate(self));
}

Value round_filter(const Value& self, const Arguments& arguments) {
  const int64_t places = given_or(arguments[0], Value::integer(0)).as_integer();
  if (places < 0 || places > 15) throw InputError("rounding to {} places is not supported", places);
  const std::string_view method = arguments[1].is(Type::absent) ? "common" : arguments[1].text();
  if (method == "common") {
    if (self.is_integral()) return Value::integer(self.as_integer());
    // Python rounds the exact decimal expansion, as printing does.
    const Value format = Value::string(fmt::format("%.{}f", places));
    return parse_number(percent_format(format, Value::real(self.as_real())), false);
  }
  if (method != "ceil" && method != "floor") throw InputError("round has no such method");
  const double scale = std::pow(10, places);
  const double scaled = self.as_real() * scale;
  const Value whole = Value::real(method == "ceil" ? std::ceil(scaled) : std::floor(scaled));
  return apply(Operator::divide, int_filter(whole, {}),
               Value::integer(static_cast<int64_t>(scale)));
}

Value length_filter(const Value& self, const Arguments&) { return Value::integer(self.length()); }
Value escape_filter(const Value& self, const Arguments&) { return escape_html(self); }

constexpr auto all_filters = std::to_array<Builtin>({
    {"abs", "", abs_filter},
    {"capitalize", "", [](auto& x, auto&) { return call_method(to_string(x), "capitalize"); }},
    {"count", "", length_filter},
    {"d", "default_value? boolean?", default_filter},
    {"default", "default_value? boolean?", default_filter},
    {"dictsort", "case_sensitive? by? reverse?", dictsort_filter},
    {"e", "", escape_filter},
    {"escape", "", escape_filter},
    {"first", "", first_filter},
    {"float", "default?", float_filter},
    {"forceescape", "", [](auto& x, auto&) { return escape_html(plain_string(x)); }},
    {"format", "*", format_filter},
    {"indent", "width? first? blank?", indent_filter},
    {"int", "default? base?", int_filter},
    {"items", "", items_filter},
    {"join", "d? attribute?", join_filter},
    {"last", "", last_filter},
    {"length", "", length_filter},
    {"list", "", [](auto& x, auto&) { return Value::list(elements_of(x)); }},
    {"lower", "", [](auto& x, auto&) { return call_method(to_string(x), "lower"); }},
    {"map", "*", map_filter},
    {"max", "case_sensitive? attribute?", extreme_filter<Operator::greater>},
    {"min", "case_sensitive? attribute?", extreme_filter<Operator::less>},
    {"reject", "*", select_filter<false, false>},
    {"rejectattr", "*", select_filter<false, true>},
    {"replace", "old new count?", replace_filter},
    {"reverse", "", reverse_filter},
    {"round", "precision? method?", round_filter},
    {"safe", "", [](auto& x, auto&) { return to_string(x).with_markup(true); }},
    {"select", "*", select_filter<true, false>},
    {"selectattr", "*", select_filter<true, true>},
    {"sort", "reverse? case_sensitive? attribute?", sort_filter},
    {"string", "", [](auto& x, auto&) { return to_string(x); }},
    {"sum", "attribute? start?", sum_filter},
    {"title", "", title_filter},
    {"tojson", "ensure_ascii? indent? separators? sort_keys?", to_json},
    {"trim", "chars?",
     [](auto& x, auto& a) { return call_method(to_string(x), "strip", a.positional); }},
    {"unique", "case_sensitive? attribute?", unique_filter},
    {"upper", "", [](auto& x, auto&) { return call_method(to_string(x), "upper"); }},
    // clang-format off
    {"attr"}, {"batch"}, {"center"}, {"filesizeformat"}, {"groupby"}, {"pprint"}, {"random"},
    {"slice"}, {"striptags"}, {"truncate"}, {"urlencode"}, {"urlize"}, {"wordcount"}, {"wordwrap"},
    {"xmlattr"},
    // clang-format on
});

}  // namespace

const Builtin* find_filter(std::string_view name) { return find_builtin(all_filters, name); }

}  // namespace troupe::lm::jinja
