#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe::pipeline {

/// A stage's state after some step, for one reader. Any thread may call it.
///
/// Nothing changes that state before the next step ends, so it is read where it lies while that
/// step computes. Only what is still unread by then gets copied.
class Snapshot {
 public:
  /// No work may be pending on the tensors.
  void take(std::string reader, Tensors tensors);
  /// Call it before changing any of them.
  void preserve();

  /// Elements `first` to `first + count` of one tensor, in host memory. Each is read once, in
  /// order.
  Tensor read(const std::string& reader, size_t item, int64_t first, int64_t count);
  void release(const std::string& reader);

 private:
  std::mutex mutex_;
  std::string reader_;
  Tensors tensors_;  // Undefined once they are read.
  bool is_preserved_ = false;
};

}  // namespace troupe::pipeline
