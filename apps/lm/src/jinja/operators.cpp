// Python's operators, and Jinja2's ways to look up attributes and items.

#include <algorithm>
#include <array>
#include <cmath>

#include "jinja/builtins.hpp"

namespace troupe::lm::jinja {
namespace {

bool starts_character(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) != 0x80; }

[[noreturn]] void refuse_operands(Operator op, const Value& a, const Value& b) {
  constexpr std::array symbols{"+", "-", "*", "/", "//", "%", "**"};
  const std::string_view symbol = symbols.at(static_cast<size_t>(op));
  if (b.is(Type::undefined)) b.refuse(fmt::format("an operand of '{}'", symbol));
  a.refuse(fmt::format("combined with {} by '{}'", b.type_name(), symbol));
}

Value real_arithmetic(Operator op, double a, double b) {
  if (op == Operator::add) return Value::real(a + b);
  if (op == Operator::subtract) return Value::real(a - b);
  if (op == Operator::multiply) return Value::real(a * b);
  if (op == Operator::divide) return Value::real(a / b);
  if (op == Operator::power) return Value::real(std::pow(a, b));
  // The remainder takes the sign of the divisor.
  const double truncated = std::fmod(a, b);
  const bool wraps = truncated != 0 && (truncated < 0) != (b < 0);
  if (op == Operator::modulo) return Value::real(std::copysign(truncated + (wraps ? b : 0), b));
  const double quotient = (a - truncated) / b - (wraps ? 1 : 0);
  const double whole = std::floor(quotient);
  return Value::real(std::copysign(quotient - whole > 0.5 ? whole + 1 : whole, a / b));
}

Value integer_arithmetic(Operator op, int64_t a, int64_t b) {
  int64_t result = 1;
  bool overflow = false;
  if (op == Operator::add) {
    overflow = __builtin_add_overflow(a, b, &result);
  } else if (op == Operator::subtract) {
    overflow = __builtin_sub_overflow(a, b, &result);
  } else if (op == Operator::multiply) {
    overflow = __builtin_mul_overflow(a, b, &result);
  } else if (op == Operator::power) {
    for (int64_t i = 0; i < std::min<int64_t>(b, 64) && !overflow; ++i) {
      overflow = __builtin_mul_overflow(result, a, &result);
    }
  } else if (a == INT64_MIN && b == -1) {
    overflow = true;
  } else {
    const int64_t wraps = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
    result = op == Operator::modulo ? a % b + wraps * b : a / b - wraps;
  }
  if (overflow) throw InputError("integers beyond 64 bits are not supported");
  return Value::integer(result);
}

Value arithmetic(Operator op, const Value& a, const Value& b) {
  const bool divides = op >= Operator::divide && op <= Operator::modulo;
  if (divides && !b.truthy()) throw InputError("division by zero");
  // Jinja2 gives `-2 ** n` one sign if `n` is a constant, and another if it is a variable.
  if (op == Operator::power && std::signbit(a.as_real())) {
    throw InputError("a power of a negative number is not supported");
  }
  if (a.is_integral() && b.is_integral()) {
    if (op != Operator::divide && (op != Operator::power || b.as_integer() >= 0)) {
      return integer_arithmetic(op, a.as_integer(), b.as_integer());
    }
    // Python rounds the exact quotient, and not each operand first.
    if (std::max(std::abs(a.as_real()), std::abs(b.as_real())) >= 0x1p53) {
      throw InputError("dividing integers beyond 53 bits is not supported");
    }
  }
  return real_arithmetic(op, a.as_real(), b.as_real());
}

bool can_grow(const Value& value) {
  return value.is(Type::string) || value.is(Type::list) || value.is(Type::tuple);
}

Value joined(const Value& a, const Value& b) {
  if (!a.is(Type::string)) {
    Values elements;
    elements.reserve(a.elements().size() + b.elements().size());
    elements.insert(elements.end(), a.elements().begin(), a.elements().end());
    elements.insert(elements.end(), b.elements().begin(), b.elements().end());
    return Value::container(a.type(), std::move(elements));
  }
  if (a.is_markup() != b.is_markup()) return joined(escape_html(a), escape_html(b));
  if (!a.truthy()) return b;
  if (!b.truthy()) return a;
  std::string text;
  text.reserve(std::min(a.text().size() + b.text().size(), max_text_bytes));
  append(text, a.text());
  append(text, b.text());
  return Value::string(std::move(text)).with_markup(a.is_markup());
}

Value repeated(const Value& sequence, int64_t times) {
  if (sequence.is(Type::string)) {
    std::string text;
    append(text, sequence.text(), times);
    return Value::string(std::move(text)).with_markup(sequence.is_markup());
  }
  Values elements;
  for (int64_t i = 0; i < times && sequence.truthy(); ++i) {
    elements.insert(elements.end(), sequence.elements().begin(), sequence.elements().end());
  }
  return Value::container(sequence.type(), std::move(elements));
}

bool has_member(const Value& container, const Value& member) {
  if (container.is(Type::string)) {
    return search(container.text(), member.text()) != std::string_view::npos;
  }
  if (container.is(Type::dict) || container.is(Type::dict_keys)) check_hashable(member);
  if (container.is(Type::dict)) return find_entry(container.elements(), member) != nullptr;
  const Value all = container.iterated();
  return std::ranges::any_of(all.elements(), [&](const Value& x) { return equal(x, member); });
}

/// Whether `name` is among the words of `list`, each of which has a space on both sides.
bool is_listed(std::string_view name, std::string_view list) {
  if (name.empty() || name.find(' ') != std::string_view::npos) return false;
  for (size_t at = 0; (at = list.find(name, at + 1)) != std::string_view::npos;) {
    if (list[at - 1] == ' ' && list[at + name.size()] == ' ') return true;
  }
  return false;
}

/// Python's `getattr` as the sandbox allows it. The result is absent if there is no such attribute.
Value python_attribute(const Value& object, const Value& key) {
  const std::string_view name = key.text();
  spend_on_bytes(name.size());
  if (object.is(Type::namespace_)) {
    const Value* found = find_entry(object.elements(), key);
    return found == nullptr ? Value() : *found;
  }
  if (find_method(object.type(), name) != nullptr) {
    return Value::container(Type::function, {key, object});
  }
  // The sandbox hides the methods that change a list or a dict.
  if (object.is(Type::dict) && is_listed(name, " clear pop popitem setdefault update ")) {
    return Value::undefined(key);
  }
  constexpr std::string_view of_numbers =
      " as_integer_ratio bit_count bit_length conjugate denominator from_bytes fromhex hex imag "
      "is_integer numerator real to_bytes ";
  const bool is_opaque = object.is(Type::range) || object.is_view() || object.type() > Type::dict;
  if (is_opaque || (object.is_number() && is_listed(name, of_numbers)) ||
      (object.is_markup() && is_listed(name, " escape striptags unescape ")) ||
      (name.starts_with("__") && name.ends_with("__"))) {
    throw InputError("the attribute '{}' of {} is not supported", abridged(name),
                     object.type_name());
  }
  return {};
}

/// Python's `object[key]`. The result is absent if there is no such item.
Value python_item(const Value& object, const Value& key) {
  if (object.is(Type::dict)) {
    const Value* found = find_entry(object.elements(), key);
    return found == nullptr ? Value() : *found;
  }
  if (!key.is_integral()) return {};
  const int64_t index = key.as_integer();
  if (object.is_array()) {
    const int64_t size = object.length();
    return index < -size || index >= size ? Value()
                                          : object.elements()[index < 0 ? index + size : index];
  }
  if (!object.is(Type::string)) return {};
  const std::string_view text = object.text();
  const std::string_view rest = text.substr(offset_of(text, index));
  if (rest.empty() || (index < 0 && index < -count_characters(rest))) return {};
  return object.substring(rest.substr(0, offset_of(rest, 1)));
}

}  // namespace

Value apply(Operator op, const Value& a, const Value& b) {
  switch (op) {
    case Operator::equal:
      return Value::boolean(equal(a, b));
    case Operator::not_equal:
      return Value::boolean(!equal(a, b));
    case Operator::less:
      return Value::boolean(order(a, b) < 0);
    case Operator::less_equal:
      return Value::boolean(order(a, b) <= 0);
    case Operator::greater:
      return Value::boolean(order(a, b) > 0);
    case Operator::greater_equal:
      return Value::boolean(order(a, b) >= 0);
    case Operator::in:
      return Value::boolean(has_member(b, a));
    case Operator::not_in:
      return Value::boolean(!has_member(b, a));
    default:
      break;
  }
  if (a.is_number() && b.is_number()) return arithmetic(op, a, b);
  if (op == Operator::add && can_grow(a) && a.type() == b.type()) return joined(a, b);
  if (op == Operator::multiply && can_grow(a)) return repeated(a, b.as_integer());
  if (op == Operator::multiply && can_grow(b)) return repeated(b, a.as_integer());
  if (op == Operator::modulo && a.is(Type::string)) return percent_format(a, b);
  refuse_operands(op, a, b);
}

Value negate(const Value& number) {
  if (!number.is_integral()) return Value::real(-number.as_real());
  return integer_arithmetic(Operator::subtract, 0, number.as_integer());
}

Value get_attribute(const Value& object, const Value& name) {
  if (object.is(Type::undefined)) object.refuse(fmt::format("asked for '{}'", name.text()));
  Value found = python_attribute(object, name);
  if (found.is(Type::absent)) found = python_item(object, name);
  return found.is(Type::absent) ? Value::undefined(name) : found;
}

Value get_item(const Value& object, const Value& key) {
  if (object.is(Type::undefined)) object.refuse("indexed");
  Value found = python_item(object, key);
  if (found.is(Type::absent) && key.is(Type::string)) found = python_attribute(object, key);
  return found.is(Type::absent) ? Value::undefined(key) : found;
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  const auto bound = [](const Value& given, int64_t fallback) {
    return given.is_given() ? given.as_integer() : fallback;
  };
  const int64_t stride = std::clamp<int64_t>(bound(step, 1), -INT32_MAX, INT32_MAX);
  if (stride == 0) throw InputError("the step of a slice cannot be zero");
  if (object.is(Type::string) && stride == 1) {
    const std::string_view text = object.text();
    const size_t begin = offset_of(text, bound(start, 0));
    const size_t end = stop.is_given() ? offset_of(text, stop.as_integer()) : text.size();
    return object.substring(text.substr(begin, std::max(begin, end) - begin));
  }
  if (!object.is_array() && !object.is(Type::string)) object.refuse("sliced");

  const Value all = object.iterated();
  const int64_t size = all.length();
  const int64_t lowest = stride < 0 ? -1 : 0;
  const auto clamped = [&](int64_t index) {
    return std::clamp(index < 0 ? index + size : index, lowest, size + lowest);
  };
  const int64_t end = clamped(bound(stop, stride < 0 ? INT64_MIN : INT64_MAX));
  Values picked;
  for (int64_t i = clamped(bound(start, lowest)); stride < 0 ? i > end : i < end; i += stride) {
    picked.push_back(all.elements()[i]);
  }
  if (object.is_array()) return Value::container(object.type(), std::move(picked));
  std::string text;
  for (const Value& character : picked) text += character.text();
  return Value::string(std::move(text)).with_markup(object.is_markup());
}

int64_t count_characters(std::string_view text) {
  spend(text.size() / 16);
  return std::ranges::count_if(text, starts_character);
}

size_t offset_of(std::string_view text, int64_t index) {
  const bool backwards = index < 0;
  size_t offset = backwards ? text.size() : 0;
  for (; index < 0 && offset > 0; index += starts_character(text[offset]) ? 1 : 0) --offset;
  while (index > 0 && offset < text.size()) {
    ++offset;
    if (offset == text.size() || starts_character(text[offset])) --index;
  }
  spend((backwards ? text.size() - offset : offset) / 16);
  return offset;
}

size_t search(std::string_view text, std::string_view part, bool backwards) {
  if (part.empty()) return backwards ? text.size() : 0;
  for (size_t from = backwards ? text.size() : 0;;) {
    const size_t at = backwards ? text.substr(0, from).rfind(part[0]) : text.find(part[0], from);
    if (at == std::string_view::npos) {
      spend_on_bytes(backwards ? from : text.size() - from);
      return at;
    }
    spend_on_bytes((backwards ? from - at : at - from) + part.size());
    if (text.substr(at).starts_with(part)) return at;
    from = backwards ? at : at + 1;
  }
}

}  // namespace troupe::lm::jinja
