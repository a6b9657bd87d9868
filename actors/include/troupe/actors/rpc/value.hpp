#pragma once

// Every argument and result travels as a `Value`, which carries its own type. So a call by name and
// a typed call are one thing to the callee, and a wrong argument is an error and never garbage.

#include <concepts>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <typeinfo>
#include <utility>
#include <variant>
#include <vector>

#include "troupe/actors/wire.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe::rpc {

/// Converts between `T` and `Value`, with `static Value to(const T&)` and `static T from(const
/// Value&)`. It is Troupe's own: a type of yours needs only `TROUPE_FIELDS` or a `wire::Codec`.
template <class T>
struct Convert;

/// Numbers, enumerations, strings, tensors, shapes, remote references, any struct with
/// `TROUPE_FIELDS` or a `wire::Codec`; and vectors, maps, optionals and tuples of these.
template <class T>
concept Sendable = requires { sizeof(Convert<T>); };

/// One worker's claim on an object that some worker owns; see `Ref`.
class Hold;

/// Anything `Sendable`, with its type. Copies share tensors and references. Any thread may use a
/// const `Value`.
class Value {
 public:
  using List = std::vector<Value>;
  using Dict = std::map<std::string, Value>;
  using Reference = std::shared_ptr<Hold>;

  /// A struct. It stays encoded until it is asked for by its type.
  struct Object {
    std::string type;
    Parcel parcel;
  };

  /// `uint64_t` holds only what `int64_t` cannot.
  using Variant = std::variant<std::monostate, bool, int64_t, uint64_t, float, double, std::string,
                               Tensor, List, Dict, Reference, Object>;

  /// The empty value, which stands for the result of a void function, and for an undefined tensor.
  Value() = default;
  Value(const char* text) : variant_(std::string(text)) {}
  template <class T>
    requires(!std::same_as<T, Value> && Sendable<T>)
  Value(const T& value) : Value(Convert<T>::to(value)) {}

  /// Throws a `TypeError` if it holds something else. Integers convert to floating point, and to
  /// any integer type that they fit.
  template <Sendable T>
  T as() const {
    return Convert<T>::from(*this);
  }

  bool empty() const { return variant_.index() == 0; }

  // For `Convert`. These, `Variant`, `Object` and `Reference` are Troupe's own, and not part of the
  // compatibility promise.

  static Value holding(Variant variant);
  const Variant& variant() const { return variant_; }
  /// Null unless it holds that alternative of `Variant`.
  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&variant_);
  }
  /// The same, but throws a `TypeError` that names `wanted`.
  template <class T>
  const T& get(std::string_view wanted) const {
    if (get_if<T>() == nullptr) refuse(wanted);
    return *get_if<T>();
  }
  [[noreturn]] void refuse(std::string_view wanted) const;

 private:
  Variant variant_;
};

using List = Value::List;
using Dict = Value::Dict;

namespace detail {

/// A name from `typeid`, as C++ spells it. Any other text stays as it is.
std::string type_name(const std::string& mangled);

}  // namespace detail

}  // namespace troupe::rpc

namespace troupe {

/// So `Weights` are sendable. Each tensor is read when the message is sent.
template <>
struct wire::Codec<LazyTensor> {
  static void write(Writer& out, const LazyTensor& weight);
  static void read(Reader& in, LazyTensor& weight);
};

template <>
struct wire::Codec<rpc::Value> {
  static void write(Writer& out, const rpc::Value& value);
  static void read(Reader& in, rpc::Value& value);
};

template <>
struct wire::Codec<rpc::Value::Object> {
  static void write(Writer& out, const rpc::Value::Object& object);
  static void read(Reader& in, rpc::Value::Object& object);
};

template <>
struct wire::Codec<rpc::Value::Reference> {
  static void write(Writer& out, const rpc::Value::Reference& reference);
  static void read(Reader& in, rpc::Value::Reference& reference);
};

}  // namespace troupe

namespace troupe::rpc {

template <wire::Encodable T>
struct Convert<T> {
  static Value to(const T& value) {
    return Value::holding(Value::Object{typeid(T).name(), encode(value, wire::TensorMode::live)});
  }
  static T from(const Value& value) {
    const auto* object = value.get_if<Value::Object>();
    if (object == nullptr || object->type != typeid(T).name()) {
      value.refuse("a " + detail::type_name(typeid(T).name()));
    }
    return decode<T>(object->parcel);
  }
};

template <>
struct Convert<Value> {
  static Value to(const Value& value) { return value; }
  static Value from(const Value& value) { return value; }
};

template <>
struct Convert<bool> {
  static Value to(bool value) { return Value::holding(value); }
  static bool from(const Value& value) { return value.get<bool>("a boolean"); }
};

template <wire::Encodable T>
  requires std::integral<T>
struct Convert<T> {
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  static constexpr Wide low = std::numeric_limits<T>::min();  // NOLINT(bugprone-signed-char-misuse)
  static constexpr Wide high = std::numeric_limits<T>::max();

  static Value to(Wide value) {
    return std::in_range<int64_t>(value) ? Value::holding(static_cast<int64_t>(value))
                                         : Value::holding(value);
  }
  static T from(const Value& value) {
    const auto narrow = [&](auto number) {
      if (std::cmp_less(number, low) || std::cmp_greater(number, high)) {
        value.refuse(fmt::format("an integer from {} to {}", low, high));
      }
      return static_cast<T>(number);
    };
    const auto* large = value.get_if<uint64_t>();
    return large != nullptr ? narrow(*large) : narrow(value.get<int64_t>("an integer"));
  }
};

template <wire::Encodable T>
  requires std::same_as<T, float> || std::same_as<T, double>
struct Convert<T> {
  static Value to(T value) { return Value::holding(value); }
  static T from(const Value& value) {
    if (const auto* single = value.get_if<float>()) return *single;
    if (const auto* integer = value.get_if<int64_t>()) return static_cast<T>(*integer);
    return static_cast<T>(value.get<double>("a number"));
  }
};

template <>
struct Convert<std::string> {
  static Value to(const std::string& text) { return Value::holding(text); }
  static std::string from(const Value& value) { return value.get<std::string>("a string"); }
};

template <>
struct Convert<Tensor> {
  static Value to(const Tensor& x) { return x.defined() ? Value::holding(x) : Value(); }
  static Tensor from(const Value& value) {
    return value.empty() ? Tensor() : value.get<Tensor>("a tensor");
  }
};

template <Sendable T>
struct Convert<std::optional<T>> {
  static Value to(const std::optional<T>& value) { return value ? Value(*value) : Value(); }
  static std::optional<T> from(const Value& value) {
    if (value.empty()) return std::nullopt;
    return value.as<T>();
  }
};

namespace detail {

/// A long list of numbers, which as a `List` would take many times its size.
using Numbers = std::variant<std::vector<uint8_t>, std::vector<int64_t>, std::vector<float>,
                             std::vector<double>>;
inline constexpr size_t shortest_packed = 64;

Value pack(const Numbers& numbers);
/// Visits each entry of a `List`, or of packed numbers.
void each_entry(const Value& list, const std::function<void(const Value&)>& visit);

}  // namespace detail

template <Sendable T>
struct Convert<std::vector<T>> {
  static Value to(const std::vector<T>& values) {
    if constexpr (std::is_arithmetic_v<T> && !std::is_same_v<T, bool> &&
                  !std::is_same_v<T, uint64_t>) {
      using Packed =
          std::conditional_t<std::is_floating_point_v<T> || std::is_same_v<T, uint8_t>, T, int64_t>;
      if (values.size() >= detail::shortest_packed)
        return detail::pack(std::vector<Packed>(values.begin(), values.end()));
    }
    return Value::holding(List(values.begin(), values.end()));
  }
  static std::vector<T> from(const Value& value) {
    std::vector<T> values;
    detail::each_entry(value, [&](const Value& entry) { values.push_back(entry.as<T>()); });
    return values;
  }
};

template <Sendable T>
struct Convert<std::map<std::string, T>> {
  static Value to(const std::map<std::string, T>& entries) {
    return Value::holding(Dict(entries.begin(), entries.end()));
  }
  static std::map<std::string, T> from(const Value& value) {
    std::map<std::string, T> entries;
    for (const auto& [key, entry] : value.get<Dict>("a dictionary")) {
      entries.emplace(key, entry.template as<T>());
    }
    return entries;
  }
};

template <>
struct Convert<Dims> {
  static Value to(const Dims& dims);
  static Dims from(const Value& value);
};

}  // namespace troupe::rpc
