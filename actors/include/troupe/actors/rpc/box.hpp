#pragma once

// Troupe's own, and not part of the compatibility promise.

#include <memory>
#include <type_traits>
#include <typeinfo>

#include "troupe/actors/rpc/operands.hpp"

namespace troupe::rpc {

/// A result of any type, sendable or not, on the worker that made it. Copies share the object.
class Box {
 public:
  /// Holds nothing.
  Box() = default;

  /// Holds what `make` returns, which need not be movable.
  template <class Make>
  static Box of(const Make& make) {
    using T = std::remove_cvref_t<decltype(make())>;
    struct Slot {
      explicit Slot(const Make& make) : object(make()) {}
      T object;
    };
    const auto slot = std::make_shared<Slot>(make);
    return Box({slot, &slot->object}, &kind_of<T>);
  }

  /// The object itself if it is a `T` or derives from one, and otherwise null.
  template <class T>
  std::shared_ptr<T> get() const {
    if (kind_ == nullptr) return nullptr;
    if (*kind_->type == typeid(T)) return std::static_pointer_cast<T>(object_);
    if constexpr (std::is_class_v<T>) {
      if (*kind_->type == typeid(Value))
        return nullptr;  // Every reply is a `Value`, so skip the slow test below.
      try {
        kind_->throw_address(object_.get());
      } catch (T* base) {  // NOLINT(misc-throw-by-value-catch-by-reference)
        return {object_, base};
      } catch (...) {  // NOLINT(bugprone-empty-catch): it is no `T`.
      }
    }
    return nullptr;
  }

  /// The same, but throws a `TypeError` rather than give null.
  template <class T>
  std::shared_ptr<T> itself() const {
    if (std::shared_ptr<T> same = get<T>()) return same;
    refuse(typeid(T));
  }

  /// The object itself, or else a conversion of it. Throws a `TypeError` if there is neither.
  template <class T>
  std::shared_ptr<T> to() const {
    if (std::shared_ptr<T> same = get<T>()) return same;
    if constexpr (Sendable<T>) {
      return std::make_shared<T>(value().as<T>());
    } else {
      refuse(typeid(T));
    }
  }

  /// Throws a `TypeError` if the object is not `Sendable`.
  Value value() const;

 private:
  struct Kind {
    const std::type_info* type;
    Value (*to_value)(const void*);
    /// A `catch` is the only test for a base class that works on an erased type.
    void (*throw_address)(void*);
  };

  template <class T>
  static constexpr Kind kind_of{&typeid(T),
                                []() -> Value (*)(const void*) {
                                  if constexpr (Sendable<T>) {
                                    return [](const void* object) {
                                      return Value(*static_cast<const T*>(object));
                                    };
                                  }
                                  return nullptr;
                                }(),
                                // NOLINTNEXTLINE(misc-throw-by-value-catch-by-reference)
                                [](void* object) { throw static_cast<T*>(object); }};

  Box(std::shared_ptr<void> object, const Kind* kind) : object_(std::move(object)), kind_(kind) {}
  [[noreturn]] void refuse(const std::type_info& wanted) const;

  std::shared_ptr<void> object_;
  const Kind* kind_ = nullptr;
};

}  // namespace troupe::rpc
