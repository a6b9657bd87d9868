#pragma once

// Reading the values in a settings file, such as config.json. Every failure is an `InputError`
// that names the key.

#include <cstdint>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "troupe/tensor/error.hpp"

namespace troupe::lm {

using Json = nlohmann::json;

/// Python takes the last of two equal keys, and some published files count on that.
enum class RepeatedKeys : uint8_t { last_wins, refused };

/// Refuses what nests more than 32 deep.
Json parse_object(std::string_view text, RepeatedKeys repeats = RepeatedKeys::last_wins);

/// The start of `value`, for a message.
std::string excerpt(const Json& value);

/// Null if `object` has no such key, or is no object.
const Json& member(const Json& object, std::string_view key);
/// Null counts as an empty list.
const Json::array_t& list_member(const Json& object, std::string_view key);

/// The range of a number, both ends included.
struct Limits {
  double low = 0;
  double high = 0;
};

inline constexpr Limits sizes{1, 1 << 24};
inline constexpr Limits factors{1e-6, 1e12};
inline constexpr Limits token_ids{0, (1 << 24) - 1};

/// `value` as a bool, int64_t, double or std::string. A message calls it `name`.
template <class T>
T checked(std::string_view name, const Json& value, Limits limits = {});

/// The member `key`, or `fallback` where that is null.
template <class T>
T setting(const Json& object, std::string_view key, const T& fallback, Limits limits = {}) {
  const Json& value = member(object, key);
  return value.is_null() ? fallback : checked<T>(key, value, limits);
}

template <class T>
T required(const Json& object, std::string_view key, Limits limits = {}) {
  return checked<T>(key, member(object, key), limits);
}

/// Throws unless the member `key` is null or `supported`.
void refuse_unless(const Json& object, std::string_view key, const Json& supported);

}  // namespace troupe::lm
