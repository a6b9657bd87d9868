#pragma once

#include <memory>
#include <string>
#include <utility>

#include "troupe/actors/rpc/call.hpp"

namespace troupe::rpc {

/// The type-erased base of `Ref`. `hold`, and the constructor that takes a hold, are Troupe's own.
class AnyRef {
 public:
  /// Refers to nothing, and throws when it is used.
  AnyRef() = default;
  explicit AnyRef(Value::Reference hold) : hold_(std::move(hold)) {}

  Worker owner() const;
  bool is_owner() const;
  const Value::Reference& hold() const { return hold_; }

  TROUPE_FIELDS(hold_)

 protected:
  AnyFuture copy() const;
  Box object() const;

 private:
  Value::Reference hold_;
};

/// Starts a function and returns at once. The result stays with the callee, and need not be
/// sendable. If the callee's time-out passes first, every use of the reference throws.
Ref<Value> remote(const Callee& callee, const std::string& function, List arguments = {},
                  Dict named = {});

template <auto F, class... Args>
  requires Takes<F, Args...>
Ref<ResultOf<F>> remote(const Callee& callee, const Args&... given);

/// Refers to an object that stays on one worker, its owner. A reference can be copied, and sent to
/// any worker in any argument or result. The object is freed when the last reference is dropped, or
/// its holder dies. Every use waits until the object has been made, and throws if making it failed.
/// Any thread may use a reference, until `join`. Nothing locks the object.
template <class T = Value>
class Ref : public AnyRef {
 public:
  using AnyRef::AnyRef;
  /// Takes the caller's word for the type. If that is wrong, using it throws a `TypeError`.
  explicit Ref(const AnyRef& other) : AnyRef(other) {}

  /// A copy of the object. In a context, gradients flow back to the original.
  T fetch() const { return fetch_async().wait(); }
  Future<T> fetch_async() const {
    static_assert(Sendable<T> || std::is_void_v<T>, "give the type TROUPE_FIELDS to fetch it");
    return Future<T>(copy());
  }

  /// The object itself. On any worker but its owner, it throws a `TypeError`.
  std::shared_ptr<T> local() const { return object().template to<T>(); }

  // These run `F` on the owner, with the object as its first argument.

  template <auto F, class... Args>
    requires Answers<F, Ref, Args...>
  ResultOf<F> call(const Args&... given) const {
    return rpc::call<F>(owner(), *this, given...);
  }
  template <auto F, class... Args>
    requires Answers<F, Ref, Args...>
  Future<ResultOf<F>> call_async(const Args&... given) const {
    return rpc::call_async<F>(owner(), *this, given...);
  }
  template <auto F, class... Args>
    requires Takes<F, Ref, Args...>
  Ref<ResultOf<F>> remote(const Args&... given) const {
    return rpc::remote<F>(owner(), *this, given...);
  }
};

template <class T>
struct Convert<Ref<T>> {
  static Value to(const Ref<T>& ref) { return Value::holding(ref.hold()); }
  static Ref<T> from(const Value& value) {
    return Ref<T>(value.get<Value::Reference>("a remote reference"));
  }
};

template <auto F, class... Args>
  requires Takes<F, Args...>
Ref<ResultOf<F>> remote(const Callee& callee, const Args&... given) {
  return Ref<ResultOf<F>>(remote(callee, detail::name_of<F>(),
                                 arguments_for(detail::SignatureOf<decltype(F)>(), given...)));
}

/// Constructs an object of a registered class on `callee`.
template <class T, class... Args>
  requires std::constructible_from<T, const Args&...>
Ref<T> create(const Callee& callee, const Args&... given) {
  return Ref<T>(
      remote(callee, detail::name_of(&detail::class_key<T>, typeid(T)), {Value(given)...}));
}

namespace detail {
AnyRef own(Box object);
}

/// A reference to `object`, with this worker as its owner.
template <class T>
Ref<T> share(T object) {
  return Ref<T>(detail::own(Box::of([&] { return std::move(object); })));
}

}  // namespace troupe::rpc
