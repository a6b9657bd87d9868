#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "troupe/lm/tokenizer.hpp"
#include "troupe/lm/tokens.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::lm {

/// Ids on their way into a temporary file. That has no name, so nothing is left of it however the
/// process ends.
class Spool {
 public:
  void append(const Ids& ids);
  /// What was appended since the last call.
  Tokens finish();

 private:
  void flush();

  std::vector<int32_t> buffer_;
  Descriptor file_;
  int64_t size_ = 0;
};

}  // namespace troupe::lm
