#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace troupe {

/// The number that all of `text` spells, if it does.
template <class T>
std::optional<T> as_number(std::string_view text) {
  T value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

}  // namespace troupe
