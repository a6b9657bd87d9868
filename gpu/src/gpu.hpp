#pragma once

#include <mutex>
#include <set>

#include "allocator.hpp"

namespace troupe::gpu {

/// What all the streams of one device share.
class Gpu {
 public:
  /// Never destroyed, since tensors with static lifetime are freed after `main` returns.
  explicit Gpu(int index);

  int index() const { return index_; }
  Device device() const { return {Device::Kind::cuda, index_}; }
  int processors() const { return processors_; }
  /// The compute capability, as 90.
  int architecture() const { return architecture_; }
  size_t total_bytes() const { return total_bytes_; }
  Allocator& memory() { return memory_; }
  Allocator& pinned_memory() { return pinned_memory_; }

  /// Lets copies from another GPU skip the host, if the two are connected.
  void enable_peer_access(int peer);

  /// Pinned memory with a `Fault` that reports nothing yet.
  BlockPtr new_fault(const Lane& lane);

 private:
  int index_;
  int processors_ = 0;
  int architecture_ = 0;
  size_t total_bytes_ = 0;
  std::mutex peers_mutex_;
  std::set<int> peers_;
  Allocator memory_{index_, Allocator::Kind::device};
  Allocator pinned_memory_{index_, Allocator::Kind::pinned};
};

}  // namespace troupe::gpu
