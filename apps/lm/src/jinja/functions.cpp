// Jinja2's tests, the global functions, and how any built-in gets its arguments.

#include <algorithm>
#include <array>

#include "jinja/builtins.hpp"

namespace troupe::lm::jinja {
namespace {

template <Type... types>
Value type_test(const Value& self, const Arguments&) {
  return Value::boolean((self.is(types) || ...));
}

template <Operator op>
Value operator_test(const Value& self, const Arguments& arguments) {
  return apply(op, self, arguments[0]);
}

template <bool truth>
Value truth_test(const Value& self, const Arguments&) {
  return Value::boolean(self.is(Type::boolean) && self.truthy() == truth);
}

Value leaves_remainder(const Value& number, const Value& divisor, int64_t remainder) {
  return apply(Operator::equal, apply(Operator::modulo, number, divisor),
               Value::integer(remainder));
}

Value iterable_test(const Value& self, const Arguments&) {
  return Value::boolean(self.is_sized() || self.is(Type::undefined) || self.is(Type::generator) ||
                        self.is(Type::loop));
}

/// Python's `is`. Whether two equal strings or numbers are one object is an accident of CPython.
Value sameas_test(const Value& self, const Arguments& arguments) {
  const Value& other = arguments[0];
  if (self.type() != other.type()) return Value::boolean(false);
  if (self.is(Type::list) || self.is(Type::dict) || self.is(Type::namespace_)) {
    return Value::boolean(self.address() == other.address());
  }
  if (!equal(self, other)) return Value::boolean(false);
  if (!self.is(Type::none) && !self.is(Type::boolean)) self.refuse("tested with 'sameas'");
  return Value::boolean(true);
}

template <const Builtin* (*find)(std::string_view)>
Value exists_test(const Value& self, const Arguments&) {
  check_hashable(self);
  return Value::boolean(self.is(Type::string) && find(self.text()) != nullptr);
}

constexpr auto all_tests = std::to_array<Builtin>({
    {"defined", "", [](auto& x, auto&) { return Value::boolean(!x.is(Type::undefined)); }},
    {"undefined", "", type_test<Type::undefined>},
    {"none", "", type_test<Type::none>},
    {"boolean", "", type_test<Type::boolean>},
    {"true", "", truth_test<true>},
    {"false", "", truth_test<false>},
    {"integer", "", type_test<Type::integer>},
    {"float", "", type_test<Type::real>},
    {"number", "", type_test<Type::boolean, Type::integer, Type::real>},
    {"string", "", type_test<Type::string>},
    {"mapping", "", type_test<Type::dict>},
    {"iterable", "", iterable_test},
    {"sequence", "",
     type_test<Type::undefined, Type::string, Type::list, Type::tuple, Type::range, Type::dict>},
    {"callable", "", type_test<Type::undefined, Type::function, Type::macro, Type::loop>},
    {"escaped", "", [](auto& x, auto&) { return Value::boolean(x.is_markup()); }},
    {"lower", "", [](auto& x, auto&) { return call_method(to_string(x), "islower"); }},
    {"upper", "", [](auto& x, auto&) { return call_method(to_string(x), "isupper"); }},
    {"even", "", [](auto& x, auto&) { return leaves_remainder(x, Value::integer(2), 0); }},
    {"odd", "", [](auto& x, auto&) { return leaves_remainder(x, Value::integer(2), 1); }},
    {"divisibleby", "num", [](auto& x, auto& a) { return leaves_remainder(x, a[0], 0); }},
    {"sameas", "other", sameas_test},
    {"filter", "", exists_test<find_filter>},
    {"test", "", exists_test<find_test>},
    {"in", "seq", operator_test<Operator::in>},
    {"==", "_", operator_test<Operator::equal>},
    {"eq", "_", operator_test<Operator::equal>},
    {"equalto", "_", operator_test<Operator::equal>},
    {"!=", "_", operator_test<Operator::not_equal>},
    {"ne", "_", operator_test<Operator::not_equal>},
    {"<", "_", operator_test<Operator::less>},
    {"lt", "_", operator_test<Operator::less>},
    {"lessthan", "_", operator_test<Operator::less>},
    {"<=", "_", operator_test<Operator::less_equal>},
    {"le", "_", operator_test<Operator::less_equal>},
    {">", "_", operator_test<Operator::greater>},
    {"gt", "_", operator_test<Operator::greater>},
    {"greaterthan", "_", operator_test<Operator::greater>},
    {">=", "_", operator_test<Operator::greater_equal>},
    {"ge", "_", operator_test<Operator::greater_equal>},
});

void append_time_field(std::string& out, const std::tm& time, std::string_view directive) {
  if (directive == "%z" || directive == "%Z") return;  // Python's `now()` has no time zone.
  constexpr std::string_view supported = "aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyY%";
  if (supported.find(directive.back()) == std::string_view::npos || directive.size() < 2) {
    throw InputError("the time format '{}' is not supported", directive);
  }
  std::array<char, 64> field{};
  const std::string format(directive);
  append(out, {field.data(), std::strftime(field.data(), field.size(), format.c_str(), &time)});
}

}  // namespace

const Value& Arguments::operator[](size_t index) const {
  static const Value absent;
  return index < positional.size() ? positional[index] : absent;
}

Value Builtin::operator()(const Value& self, Arguments arguments) const {
  if (function == nullptr) throw InputError("'{}' is not supported", name);
  if (parameters == "*") return function(self, arguments);
  size_t count = 0;
  size_t keywords_used = 0;
  for (std::string_view rest = parameters; !rest.empty(); ++count) {
    std::string_view parameter = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(parameter.size() + 1, rest.size()));
    const bool is_optional = parameter.ends_with('?');
    if (is_optional) parameter.remove_suffix(1);
    if (count < arguments.positional.size()) continue;
    const Value* keyword = find_entry(arguments.keywords, Value::borrowed(parameter));
    if (keyword != nullptr && parameter != "_") {
      arguments.positional.resize(count);
      arguments.positional.push_back(*keyword);
      ++keywords_used;
    } else if (!is_optional) {
      throw InputError("'{}' lacks its argument {}", name, count + 1);
    }
  }
  if (arguments.positional.size() > count || 2 * keywords_used < arguments.keywords.size()) {
    throw InputError("'{}' is given an argument that it does not take", name);
  }
  return function(self, arguments);
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return &builtin;
  }
  return nullptr;
}

const Builtin* find_test(std::string_view name) { return find_builtin(all_tests, name); }

bool as_flag(const Value& argument) {
  if (argument.is(Type::absent)) return false;
  const int64_t number = argument.as_integer();
  if (number < INT32_MIN || number > INT32_MAX)
    throw InputError("{} is too large for a flag", number);
  return number != 0;
}

Value make_range(const Arguments& arguments) {
  const size_t count = arguments.positional.size();
  if (count < 1 || count > 3 || !arguments.keywords.empty()) {
    throw InputError("range takes one, two or three integers");
  }
  int64_t next = count > 1 ? arguments[0].as_integer() : 0;
  const int64_t stop = arguments[count > 1 ? 1 : 0].as_integer();
  const int64_t step = count > 2 ? arguments[2].as_integer() : 1;
  if (step == 0) throw InputError("the step of a range cannot be zero");
  Values numbers;
  while (step > 0 ? next < stop : next > stop) {
    if (std::ssize(numbers) == max_range_length) {
      throw InputError("a range is longer than {}", max_range_length);
    }
    numbers.push_back(Value::integer(next));
    if (__builtin_add_overflow(next, step, &next)) break;
  }
  return Value::container(Type::range, std::move(numbers));
}

Values make_entries(const Arguments& arguments) {
  if (arguments.positional.empty()) return arguments.keywords;
  if (arguments.positional.size() > 1) throw InputError("a dict is made from one argument at most");
  const Value& source = arguments[0];
  if (source.is(Type::undefined)) source.refuse("made a dict");
  const Value pairs = source.is(Type::dict) ? view_of(source, Type::dict_items) : source.iterated();
  Values entries;
  for (const Value& element : pairs.elements()) {
    const Value pair = element.iterated();
    if (pair.elements().size() != 2) throw InputError("a dict is made from pairs");
    set_entry(entries, pair.elements()[0], pair.elements()[1]);
  }
  for (size_t i = 0; i < arguments.keywords.size(); i += 2) {
    set_entry(entries, arguments.keywords[i], arguments.keywords[i + 1]);
  }
  return entries;
}

Value format_time(const std::tm& time, const Arguments& arguments) {
  if (arguments.positional.size() != 1 || !arguments.keywords.empty()) {
    throw InputError("strftime_now takes one format");
  }
  std::string_view rest = arguments[0].text();
  spend(rest.size());
  if (rest.find('\0') != std::string_view::npos) throw InputError("a time format cannot hold NUL");
  std::string out;
  for (size_t at = 0; (at = rest.find('%')) != std::string_view::npos;) {
    append(out, rest.substr(0, at));
    rest.remove_prefix(at);
    const std::string_view directive =
        rest.substr(0, offset_of(rest, rest.starts_with("%-") ? 3 : 2));
    append_time_field(out, time, directive);
    rest.remove_prefix(directive.size());
  }
  append(out, rest);
  return Value::string(std::move(out));
}

}  // namespace troupe::lm::jinja
