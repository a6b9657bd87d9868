#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace troupe {

/// The number that all of `text` spells, if it does.
template <class T>
std::optional<T> as_number(std::string_view text) {
  T value{};
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, value);
  return error == std::errc() && end == last ? std::optional(value) : std::nullopt;
}

}  // namespace troupe
