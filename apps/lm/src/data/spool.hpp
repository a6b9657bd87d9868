#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "troupe/lm/tokenizer.hpp"
#include "troupe/lm/tokens.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::lm {

/// Buffers bytes into a temporary file. The file is unlinked at once, so nothing is left of it
/// however the process ends.
class Spool {
 public:
  void append(std::span<const std::byte> bytes);
  /// A file with what was appended since the last call; null if nothing was.
  std::shared_ptr<const InputFile> finish();

 private:
  void flush();

  std::vector<std::byte> buffer_;
  Descriptor file_;
};

/// A `Spool` for token ids, at 4 bytes each.
class TokenSpool {
 public:
  void append(const Ids& ids);
  int64_t size() const { return size_; }
  Tokens finish();

 private:
  Spool spool_;
  int64_t size_ = 0;
};

}  // namespace troupe::lm
