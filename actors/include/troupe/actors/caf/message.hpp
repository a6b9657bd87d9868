#pragma once

// Actors exchange plain structs.

#include <string_view>
#include <type_traits>

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/make_message.hpp>
#include <caf/message.hpp>

#include "troupe/actors/wire.hpp"

/// Inside a struct, makes it a message: `TROUPE_MESSAGE("point", x, y)`. Its name must be unique in
/// the program. Pass the type to `register_messages`.
#define TROUPE_MESSAGE(name, ...)                        \
  static constexpr std::string_view message_name = name; \
  TROUPE_FIELDS(__VA_ARGS__)

namespace troupe {

/// The base of a message that never leaves its node, and so may hold anything that can be copied.
struct LocalMessage {};

template <class T>
concept Message = requires { T::message_name; };

}  // namespace troupe

// CAF itself never serializes either kind.
template <class T>
  requires troupe::Message<T> || std::is_base_of_v<troupe::LocalMessage, T>
struct caf::allowed_unsafe_message_type<T> : std::true_type {};

namespace troupe {

namespace detail {

/// How a node takes in one type of message.
struct Decoder {
  caf::message (*open)(const Parcel&);
  /// Throws if the message is malformed. It runs before any tensor is allocated, on stand-ins of
  /// the right types and shapes, and calls the message's `check()` if it has one.
  void (*inspect)(const Parcel&);

  template <Message T>
  static Decoder of() {
    return {[](const Parcel& parcel) { return caf::make_message(decode<T>(parcel)); },
            [](const Parcel& parcel) {
              [[maybe_unused]] const auto message = decode<T>(parcel);
              if constexpr (requires { message.check(); }) message.check();
            }};
  }
};

void register_decoder(std::string_view name, Decoder decoder);

}  // namespace detail

/// Every node registers the same messages, at the start of `main`. Throws an `Error` if a name is
/// taken.
template <Message... Ts>
void register_messages() {
  (detail::register_decoder(Ts::message_name, detail::Decoder::of<Ts>()), ...);
}

}  // namespace troupe
