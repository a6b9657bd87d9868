#pragma once

#include <functional>
#include <mutex>

#include "protocol/messages.hpp"

namespace troupe::pipeline {

/// A stage's state after some step, read where it lies while the next step computes. The driver
/// holds back that step's update until it has read the state. Any thread may call it.
class Snapshot {
 public:
  /// No work may be pending on the tensors. Each is read in its item's type and shape.
  void take(uint64_t id, std::vector<StateItem> items, Tensors tensors);
  /// The elements, in host memory; undefined if a later snapshot has replaced the one asked for.
  /// Each tensor is read once, in order.
  Tensor read(const ReadChunk& request);
  /// Writes the items to a checkpoint's shard, and calls `report` with each answer for the driver.
  /// `check` is called now and then, and throws to call the work off.
  void write(const WriteShard& request, const std::function<void(ShardWritten)>& report,
             const std::function<void()>& check);

 private:
  StateItem item(size_t index);

  std::mutex mutex_;
  uint64_t id_ = 0;
  std::vector<StateItem> items_;
  Tensors tensors_;  // Undefined once they are read.
};

}  // namespace troupe::pipeline
