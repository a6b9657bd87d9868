#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "troupe/tensor/tensor.hpp"

struct XXH3_state_s;

namespace troupe {

/// XXH3 of all the bytes that are added, however they are divided. It detects accidents, and is no
/// defence against forgery. One thread uses it at a time.
class Checksum {
 public:
  Checksum();

  Checksum& add(std::span<const std::byte> bytes);
  Checksum& add(std::string_view text) { return add(std::as_bytes(std::span(text))); }
  /// Adds the elements in row-major order, after waiting for the current stream.
  Checksum& add(const Tensor& tensor);

  /// As 16 hexadecimal digits.
  std::string text() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

}  // namespace troupe
