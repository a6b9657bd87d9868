#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

namespace troupe {

/// The base of every exception that Troupe throws. A message gives the operation, the values and,
/// where there is one, the remedy.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message) : std::runtime_error(message) {}

  template <class First, class... Rest>
  Error(fmt::format_string<First, Rest...> format, First&& first, Rest&&... rest)
      : Error(fmt::format(format, std::forward<First>(first), std::forward<Rest>(rest)...)) {}
};

/// A file, flag or setting that the user gave is wrong. Programs exit with status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

/// Sizes, dimensions or indices do not fit the operation.
class ShapeError : public Error {
 public:
  using Error::Error;
};

/// A value or an element has the wrong type for the operation.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// A device's allocator has nothing left. The message gives the device and the size.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// The text of the exception being handled, whatever its type. Call it inside a `catch` block.
std::string current_error();

/// What an `errno` value means, such as "No such file or directory".
std::string system_message(int code);

/// `text` as one line that is safe to show on a terminal: control characters are spelled out.
std::string printable(std::string_view text);

}  // namespace troupe
