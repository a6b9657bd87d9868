#include "jinja/value.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <list>

#include "jinja/builtins.hpp"

namespace troupe::lm::jinja {
namespace {

struct StringContents {
  explicit StringContents(std::string owned) : text(std::move(owned)) {
    claim_memory(text.capacity());
  }
  StringContents(const StringContents&) = delete;
  StringContents& operator=(const StringContents&) = delete;
  ~StringContents() { release_memory(text.capacity()); }

  std::string text;
};

struct ContainerContents {
  Values elements;
  mutable bool consumed = false;  ///< Of a generator.
};

/// A pointer that owns nothing, and so is copied without counting references.
std::shared_ptr<const void> unowned(const void* pointer) {
  return {std::shared_ptr<const void>(), pointer};
}

void check_text_size(size_t bytes) {
  if (bytes > max_text_bytes)
    throw InputError("a text is longer than {} MiB", max_text_bytes >> 20);
}

int order_numbers(const Value& a, const Value& b) {
  // A long double holds every int64_t and every double exactly.
  const auto exact = [](const Value& x) -> long double {
    if (x.is_integral()) return x.as_integer();
    return x.as_real();
  };
  if (exact(a) == exact(b)) return 0;
  return exact(a) < exact(b) ? -1 : 1;
}

bool equal_dicts(std::span<const Value> a, std::span<const Value> b) {
  if (a.size() != b.size()) return false;
  for (size_t i = 0; i < a.size(); i += 2) {
    const Value* other = find_entry(b, a[i]);
    if (other == nullptr || !equal(a[i + 1], *other)) return false;
  }
  return true;
}

}  // namespace

void fail_on_steps() {
  throw InputError("the template takes more than {} steps", budget.allowed_steps);
}

void claim_memory(size_t bytes) {
  if (bytes > max_memory_bytes - budget.memory) {
    throw InputError("the template needs more than {} MiB of memory", max_memory_bytes >> 20);
  }
  budget.memory += bytes;
}

void append(std::string& text, std::string_view more, int64_t times) {
  if (times <= 0 || more.empty()) return;
  const size_t bytes = more.size() * std::min<size_t>(times, max_text_bytes + 1);
  check_text_size(text.size() + bytes);
  spend_on_bytes(bytes);
  const size_t start = text.size();
  text += more;
  // Repetition doubles what is there, since it is charged by the byte and not by the copy.
  for (size_t done = more.size(); done < bytes; done *= 2) {
    text.append(text, start, std::min(done, bytes - done));
  }
}

Value Value::undefined(Value name) {
  if (!name.is(Type::string)) return {Type::undefined, 0};
  name.type_ = Type::undefined;
  name.markup_ = false;
  return name;
}

Value Value::real(double number) {
  if (!std::isfinite(number)) throw InputError("infinity and NaN are not supported");
  return {Type::real, std::bit_cast<int64_t>(number)};
}

Value Value::string(std::string text) {
  check_text_size(text.size());
  Value value(Type::string, std::ssize(text));
  const auto owner =
      std::allocate_shared<StringContents>(Metered<StringContents>(), std::move(text));
  value.contents_ = {owner, owner->text.data()};
  return value;
}

Value Value::borrowed(std::string_view text) {
  Value value(Type::string, std::ssize(text));
  value.contents_ = unowned(text.data());
  return value;
}

Value Value::container(Type type, Values elements) {
  Value value(type, 0);
  // Destroying, comparing and printing all recurse, and this one check bounds them all.
  for (const Value& element : elements) value.depth_ = std::max(value.depth_, element.depth_);
  if (++value.depth_ > max_value_depth) {
    throw InputError("values are nested more than {} deep", max_value_depth);
  }
  value.contents_ = std::allocate_shared<ContainerContents>(Metered<ContainerContents>(),
                                                            ContainerContents{std::move(elements)});
  return value;
}

Value Value::handle(Type type, int64_t id, const void* address) {
  Value value(type, id);
  value.contents_ = unowned(address);
  return value;
}

int64_t Value::as_integer() const {
  if (!is_integral()) refuse("used as an integer");
  return number_;
}

double Value::as_real() const {
  if (!is_number()) refuse("used as a number");
  return is(Type::real) ? std::bit_cast<double>(number_) : static_cast<double>(number_);
}

std::string_view Value::text() const {
  if (!is(Type::string)) refuse("used as a string");
  return {static_cast<const char*>(contents_.get()), static_cast<size_t>(number_)};
}

std::span<const Value> Value::elements() const {
  if (is(Type::namespace_)) return *static_cast<const Values*>(contents_.get());
  if (depth_ == 0) return {};
  return static_cast<const ContainerContents*>(contents_.get())->elements;
}

bool Value::truthy() const {
  if (type_ <= Type::none) return false;
  if (is(Type::real)) return as_real() != 0;
  if (type_ <= Type::string) return number_ != 0;
  return !is_sized() || !elements().empty();
}

Value Value::substring(std::string_view part) const {
  Value value(Type::string, std::ssize(part));
  value.markup_ = markup_;
  value.contents_ = {contents_, part.data()};
  return value;
}

Value Value::with_markup(bool markup) const {
  Value value = *this;
  value.markup_ = markup;
  return value;
}

Value Value::iterated() const {
  if (is_array() || is_view()) return *this;
  if (is(Type::dict)) return view_of(*this, Type::dict_keys);
  if (is(Type::undefined)) return list({});
  if (is(Type::generator)) {
    // What a second pass yields in Python depends on how far the first one happened to read.
    if (std::exchange(static_cast<const ContainerContents*>(contents_.get())->consumed, true)) {
      throw InputError("using a generator twice is not supported; keep it with the filter 'list'");
    }
    return *this;
  }
  if (!is(Type::string)) refuse("iterated");
  const Value plain = with_markup(false);
  Values characters;
  characters.reserve(length());
  for (std::string_view rest = text(); !rest.empty();) {
    const size_t bytes = offset_of(rest, 1);
    characters.push_back(plain.substring(rest.substr(0, bytes)));
    rest.remove_prefix(bytes);
  }
  return list(std::move(characters));
}

int64_t Value::length() const {
  if (is(Type::undefined)) return 0;
  if (is(Type::string)) return count_characters(text());
  if (!is_sized()) refuse("asked for its length");
  return std::ssize(elements()) / (is(Type::dict) ? 2 : 1);
}

std::string_view Value::type_name() const {
  static constexpr std::array names{"missing argument",
                                    "Undefined",
                                    "NoneType",
                                    "bool",
                                    "int",
                                    "float",
                                    "str",
                                    "list",
                                    "tuple",
                                    "range",
                                    "dict_keys",
                                    "dict_values",
                                    "dict_items",
                                    "dict",
                                    "generator",
                                    "function",
                                    "Namespace",
                                    "Macro",
                                    "LoopContext"};
  return names.at(static_cast<size_t>(type_));
}

void Value::refuse(std::string_view used) const {
  if (is(Type::undefined) && number_ > 0) {
    const std::string_view name(static_cast<const char*>(contents_.get()), number_);
    throw InputError("'{}' is undefined, so it cannot be {}", abridged(name), used);
  }
  throw InputError("a value of type {} cannot be {}", type_name(), used);
}

bool equal(const Value& a, const Value& b) {
  spend(1);
  if (a.type() != b.type() && !(a.is_view() && b.is_view())) {
    return a.is_number() && b.is_number() && order_numbers(a, b) == 0;
  }
  switch (a.type()) {
    case Type::string:
      if (a.text().size() != b.text().size()) return false;
      spend(a.text().size() / bytes_per_step);
      return a.text() == b.text();
    case Type::undefined:
    case Type::none:
      return true;
    case Type::boolean:
    case Type::integer:
      return a.as_integer() == b.as_integer();
    case Type::real:
      return a.as_real() == b.as_real();
    case Type::list:
    case Type::tuple:
    case Type::range:
      return std::ranges::equal(a.elements(), b.elements(), equal);
    case Type::dict:
      return equal_dicts(a.elements(), b.elements());
    default:
      a.refuse("compared");
  }
}

int order(const Value& a, const Value& b) {
  spend(1);
  if (a.is_number() && b.is_number()) return order_numbers(a, b);
  if (a.is(Type::string) && b.is(Type::string)) {
    spend_on_bytes(std::min(a.text().size(), b.text().size()));
    return a.text().compare(b.text());  // UTF-8 sorts as its code points do.
  }
  if (b.is(Type::undefined)) b.refuse("ordered");
  if (a.type() != b.type() || !(a.is(Type::list) || a.is(Type::tuple))) {
    a.refuse(fmt::format("ordered against {}", b.type_name()));
  }
  const auto left = a.elements();
  const auto right = b.elements();
  for (size_t i = 0; i < std::min(left.size(), right.size()); ++i) {
    if (!equal(left[i], right[i])) return order(left[i], right[i]);
  }
  return static_cast<int>(std::ssize(left) - std::ssize(right));
}

void sort_by_first(Values& pairs) {
  // Unlike `stable_sort`, a list takes its memory from the budget.
  std::list<Value, Metered<Value>> sorted(pairs.begin(), pairs.end());
  sorted.sort(
      [](const Value& a, const Value& b) { return order(a.elements()[0], b.elements()[0]) < 0; });
  std::ranges::move(sorted, pairs.begin());
}

void check_hashable(const Value& key) {
  spend(1);
  if (key.type() <= Type::string) return;
  if (!key.is(Type::tuple)) key.refuse("used as a key");
  for (const Value& element : key.elements()) check_hashable(element);
}

const Value* find_entry(std::span<const Value> entries, const Value& key) {
  for (size_t i = 0; i < entries.size(); i += 2) {
    if (equal(entries[i], key)) return &entries[i + 1];
  }
  return nullptr;
}

void set_entry(Values& entries, const Value& key, const Value& value) {
  check_hashable(key);
  if (const Value* found = find_entry(entries, key)) {
    entries[found - entries.data()] = value;
  } else {
    entries.push_back(key);
    entries.push_back(value);
  }
}

Value view_of(const Value& dict, Type view) {
  const auto entries = dict.elements();
  Values elements;
  elements.reserve(entries.size() / 2);
  for (size_t i = 0; i < entries.size(); i += 2) {
    elements.push_back(view == Type::dict_items ? Value::pair(entries[i], entries[i + 1])
                                                : entries[view == Type::dict_keys ? i : i + 1]);
  }
  return Value::container(view, std::move(elements));
}

}  // namespace troupe::lm::jinja
