#pragma once

// What a template can do with values: operators, printing, methods, filters, tests and functions.
// Errors from here have no line yet. The interpreter adds it.

#include <ctime>
#include <span>
#include <string>
#include <string_view>

#include "jinja/value.hpp"

namespace troupe::lm::jinja {

struct Arguments {
  Values positional;
  Values keywords;  ///< Names and values in turn.

  /// Absent beyond the last one.
  const Value& operator[](size_t index) const;
};

/// A method, a filter or a test.
struct Builtin {
  std::string_view name;
  /// Such as "old new count?", where `count` is optional. A parameter named "_" has no keyword,
  /// and "*" passes all arguments on as they came.
  std::string_view parameters;
  /// Null for what Jinja2 has and this interpreter does not.
  Value (*function)(const Value& self, const Arguments& arguments) = nullptr;

  /// Calls `function` with each keyword argument moved to its position.
  Value operator()(const Value& self, Arguments arguments) const;
};

/// These give null for a name that Jinja2 does not know either.
const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_method(Type type, std::string_view name);

// operators.cpp

enum class Operator : uint8_t {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in,
};

Value apply(Operator op, const Value& a, const Value& b);
Value negate(const Value& number);
/// `object.name`, which prefers a method to an item.
Value get_attribute(const Value& object, const Value& name);
/// `object[key]`, which prefers an item to a method.
Value get_item(const Value& object, const Value& key);
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

int64_t count_characters(std::string_view text);
/// The byte at which character `index` starts, counted from the end if negative, and clamped.
size_t offset_of(std::string_view text, int64_t index);
/// Like `text.find(part)` or `text.rfind(part)`, but each partial match is charged to the budget.
size_t search(std::string_view text, std::string_view part, bool backwards = false);

// printing.cpp

/// Python's `str`, except that markup stays markup.
Value to_string(const Value& value);
Value to_json(const Value& value, const Arguments& arguments);
Value escape_html(const Value& value);
/// `format % values`
Value percent_format(const Value& format, const Value& values);
/// `format.format(...)`
Value brace_format(const Value& format, const Arguments& arguments);
/// The start of `text`, for a message.
std::string_view abridged(std::string_view text);

// methods.cpp

/// `text` without the white space, as Python defines it, at its start or its end.
std::string_view skip_spaces(std::string_view text);
std::string_view drop_trailing_spaces(std::string_view text);
Value call_method(const Value& self, std::string_view name, Values positional = {});

// functions.cpp

/// An optional argument that Python reads as a C `int`, such as the `reverse` of a sort.
bool as_flag(const Value& argument);
Value make_range(const Arguments& arguments);
/// The entries of `dict(...)` or `namespace(...)`.
Values make_entries(const Arguments& arguments);
Value format_time(const std::tm& time, const Arguments& arguments);

}  // namespace troupe::lm::jinja
