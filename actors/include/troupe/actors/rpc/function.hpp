#pragma once

// Making functions and classes callable from other workers. Code cannot be sent, so every worker
// registers the same names, at the start of `main`. Registering throws an `Error` if the name is
// taken or starts with "troupe.", or if `parameters` names only some of the function's parameters.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "troupe/actors/rpc/future.hpp"

namespace troupe::rpc {

/// A parameter's name, with its default if it has one: `"x"` or `{"scale", 2.0}`.
struct Parameter {
  Parameter(const char* name) : name(name) {}
  Parameter(std::string name, Value fallback)
      : name(std::move(name)), fallback(std::move(fallback)) {}

  std::string name;
  std::optional<Value> fallback;
};

using Parameters = std::vector<Parameter>;

template <class T>
class Ref;

namespace detail {

template <class T>
inline constexpr bool is_ref = false;
template <class T>
inline constexpr bool is_ref<Ref<T>> = true;

/// A method's object counts as its first parameter.
template <class R, class... Params>
struct Signature {
  using Result = EventualOf<R>;
};

template <class R, class... Params>
Signature<R, Params...> signature_of(const std::function<R(Params...)>&);
template <class R, class C, class... Params>
Signature<R, C&, Params...> signature_of(R (C::*)(Params...));
template <class R, class C, class... Params>
Signature<R, const C&, Params...> signature_of(R (C::*)(Params...) const);
template <class F>
auto signature_of(const F& function) -> decltype(signature_of(std::function(function)));

template <class F>
using SignatureOf = decltype(signature_of(std::declval<F>()));

/// The addresses of these variables identify a function or a class in the registry.
template <auto F>
inline char function_key = 0;
template <class T>
inline char class_key = 0;

/// The name under which `key` was registered. `what` describes it in the error if there is none.
const std::string& name_of(const void* key, const std::type_info& what);

/// A call's values, in the order of the function's parameters.
class Arguments {
 public:
  Arguments(const Parameters& parameters, List values, bool rehearsal)
      : parameters_(&parameters), values_(std::move(values)), rehearsal_(rehearsal) {}

  const List& values() const { return values_; }
  /// A rehearsal checks the arguments' types before their tensors have arrived, and must not run
  /// the function.
  bool is_rehearsal() const { return rehearsal_; }

  /// A reference to one of this worker's own objects stands for that object.
  template <class Param, class T = std::remove_cvref_t<Param>>
  std::shared_ptr<T> get(size_t index) const try {
    const Value& value = values_[index];
    if constexpr (!is_ref<T> && !std::is_same_v<T, Value>) {
      if (const auto* reference = value.get_if<Value::Reference>()) {
        if (rehearsal_) return nullptr;
        // A non-const reference must bind to the object itself, never to a converted copy.
        return std::is_same_v<Param, T&> ? owned(*reference).itself<T>()
                                         : owned(*reference).to<T>();
      }
    }
    if constexpr (Sendable<T>) {
      return std::make_shared<T>(value.as<T>());
    } else {
      value.refuse("a reference to a " + type_name(typeid(T).name()));
    }
  } catch (const TypeError&) {
    blame(index);
  }

 private:
  static Box owned(const Value::Reference& reference);
  [[noreturn]] void blame(size_t index) const;

  const Parameters* parameters_;
  List values_;
  bool rehearsal_;
};

struct Function {
  Parameters parameters;  ///< Empty if the parameters have no names.
  size_t arity = 0;
  std::function<AnyFuture(const Arguments&)> invoke;
  /// If this returns true for the first argument, the function takes any number of arguments,
  /// unchecked.
  bool (*is_variadic_for)(const Value&) = nullptr;
  bool may_return_tensors = true;
};

/// An rvalue parameter gets a copy to move from, since the argument may be an object that remote
/// references share.
template <class Param>
using Passed =
    std::conditional_t<std::is_rvalue_reference_v<Param>, std::remove_cvref_t<Param>, Param>;

template <class F, class R, class... Params>
Function erase_types(F function, Parameters parameters, Signature<R, Params...> /*signature*/) {
  const auto invoke = [function = std::move(function)]<size_t... I>(const Arguments& arguments,
                                                                    std::index_sequence<I...>) {
    [[maybe_unused]] const std::tuple held{arguments.get<Params>(I)...};
    if (arguments.is_rehearsal()) return AnyFuture::ready();
    return outcome_of([&]() -> decltype(auto) {
      return std::invoke(function, static_cast<Passed<Params>>(*std::get<I>(held))...);
    });
  };
  return {std::move(parameters), sizeof...(Params),
          [invoke](const Arguments& arguments) {
            return invoke(arguments, std::index_sequence_for<Params...>());
          },
          nullptr, !std::is_fundamental_v<EventualOf<R>>};
}

template <class F>
Function make_function(F function, Parameters parameters = {}) {
  return erase_types(std::move(function), std::move(parameters), SignatureOf<F>());
}

/// `key` may be null.
void add_function(const std::string& name, const void* key, Function function);

}  // namespace detail

/// Registers a function, a static method or a method, for typed calls and for calls by name:
///
///     rpc::register_function<scale>("scale", {"x", {"by", 2.0}});
///     rpc::register_function<&Table::lookup>("Table.lookup", {"table", "ids"});
///
/// `parameters` are needed only for named arguments and defaults. A method's first argument is its
/// object, either sent along or as a `Ref` that the callee owns.
///
/// Calls run concurrently on the callee's threads, so what they share needs a lock. A function that
/// returns a `Future` answers when that future is ready, and holds no thread meanwhile.
template <auto F>
void register_function(const std::string& name, Parameters parameters = {}) {
  detail::add_function(name, &detail::function_key<F>,
                       detail::make_function(F, std::move(parameters)));
}

/// Registers anything callable, such as a lambda with captures, for calls by name.
template <class F>
void register_function(const std::string& name, F function, Parameters parameters = {}) {
  detail::add_function(name, nullptr,
                       detail::make_function(std::move(function), std::move(parameters)));
}

/// Registers the constructor `T(Params...)`, for `create<T>` and as a function called `name`.
template <class T, class... Params>
void register_class(const std::string& name, Parameters parameters = {}) {
  const auto construct = [](const Params&... arguments) { return T(arguments...); };
  detail::add_function(name, &detail::class_key<T>,
                       detail::make_function(construct, std::move(parameters)));
}

}  // namespace troupe::rpc
