#pragma once

// Python's values, as far as a template can tell. All but namespaces are immutable, so copies
// share their contents.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "jinja/limits.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm::jinja {

enum class Type : uint8_t {
  absent,  ///< An argument that was not given. Templates never see it.
  undefined,
  none,
  boolean,
  integer,
  real,
  string,
  list,
  tuple,
  range,
  dict_keys,
  dict_values,
  dict_items,
  dict,       ///< Its elements are keys and values in turn.
  generator,  ///< Computed at once, but like Python's it is always true and has no length.
  function,   ///< Its elements are the name and, for a method, the object.
  // These three are handles to state that the interpreter owns. So no value owns anything mutable,
  // and values cannot form cycles.
  namespace_,
  macro,
  loop,
};

class Value;
using Values = std::vector<Value, Metered<Value>>;

class Value {
 public:
  Value() = default;

  /// `name` is the string that was looked up in vain, for the error if the value is used.
  static Value undefined(Value name = none());
  static Value none() { return {Type::none, 0}; }
  static Value boolean(bool truth) { return {Type::boolean, truth ? 1 : 0}; }
  static Value integer(int64_t number) { return {Type::integer, number}; }
  static Value real(double number);
  static Value string(std::string text);
  /// A string that is not copied. `text` must outlive the rendering.
  static Value borrowed(std::string_view text);
  static Value container(Type type, Values elements);
  static Value list(Values elements) { return container(Type::list, std::move(elements)); }
  static Value pair(const Value& a, const Value& b) { return container(Type::tuple, {a, b}); }
  /// The address of a namespace is that of its `Values`.
  static Value handle(Type type, int64_t id, const void* address);

  Type type() const { return type_; }
  bool is(Type type) const { return type_ == type; }
  /// In Python a bool is an int.
  bool is_integral() const { return is(Type::boolean) || is(Type::integer); }
  bool is_number() const { return is_integral() || is(Type::real); }
  bool is_array() const { return type_ >= Type::list && type_ <= Type::range; }
  bool is_view() const { return type_ >= Type::dict_keys && type_ <= Type::dict_items; }
  bool is_sized() const { return type_ >= Type::string && type_ <= Type::dict; }
  /// Whether an optional argument has a value other than None.
  bool is_given() const { return !is(Type::absent) && !is(Type::none); }
  /// Markup comes from the filters `safe` and `escape`. It escapes strings that are added to it.
  bool is_markup() const { return markup_; }

  // Each of these three throws if the value is of another type.
  int64_t as_integer() const;
  double as_real() const;
  std::string_view text() const;

  bool truthy() const;
  int64_t id() const { return number_; }
  const void* address() const { return contents_.get(); }
  /// What a container or a namespace holds.
  std::span<const Value> elements() const;

  /// `part` must lie within `text()`, whose bytes the result shares.
  Value substring(std::string_view part) const;
  Value with_markup(bool markup) const;

  /// A container with what a `for` loop would visit. It uses a generator up.
  Value iterated() const;
  int64_t length() const;

  std::string_view type_name() const;
  /// Throws an error which says that the value cannot be `used`, such as "iterated", or that it is
  /// undefined.
  [[noreturn]] void refuse(std::string_view used) const;

 private:
  Value(Type type, int64_t number) : type_(type), number_(number) {}

  Type type_ = Type::absent;
  bool markup_ = false;
  uint8_t depth_ = 0;
  int64_t number_ = 0;  ///< An integer, a real's bits, a string's size or a handle.
  std::shared_ptr<const void> contents_;
};

/// Python's `==`.
bool equal(const Value& a, const Value& b);
/// Negative, zero or positive as `a` comes before, with or after `b`.
int order(const Value& a, const Value& b);
/// Sorts pairs by their first elements, and keeps the order of ties.
void sort_by_first(Values& pairs);

/// Throws unless Python could use `key` in a dict or a set.
void check_hashable(const Value& key);
/// The value for `key` among keys and values in turn, or null.
const Value* find_entry(std::span<const Value> entries, const Value& key);
void set_entry(Values& entries, const Value& key, const Value& value);
/// The `dict_keys`, `dict_values` or `dict_items` of a dict.
Value view_of(const Value& dict, Type view);

/// Appends within the limits on steps and on the size of a text.
void append(std::string& text, std::string_view more, int64_t times = 1);

}  // namespace troupe::lm::jinja
