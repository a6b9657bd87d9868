#pragma once

#include <vector>

#include "protocol/state.hpp"
#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::pipeline {

/// A checkpoint in a temporary file that has no name, so that it ends with the process however that
/// ends. A pipe without a folder saves its state to one, if its last nodes are leaving.
class ScratchCheckpoint {
 public:
  explicit ScratchCheckpoint(std::vector<StateItem> items);

  const std::vector<StateItem>& items() const { return items_; }
  /// The next elements of the items, which lie end to end.
  void append(const Tensor& elements);
  LazyTensor tensor(size_t item) const;

 private:
  std::vector<StateItem> items_;
  std::vector<int64_t> starts_{0};
  std::string folder_;
  Descriptor file_;
};

}  // namespace troupe::pipeline
