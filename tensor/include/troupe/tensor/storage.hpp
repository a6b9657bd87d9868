#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "troupe/tensor/device.hpp"

namespace troupe {

/// A block of one device's memory, shared by the tensors that view it. Each back end derives a
/// class whose destructor frees the block. Queued kernels hold their tensors, so a block outlives
/// all work on it.
class Storage {
 public:
  Storage(Device device, std::byte* data, int64_t bytes);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  virtual ~Storage() = default;

  Device device() const { return device_; }
  std::byte* data() const { return data_; }
  int64_t bytes() const { return bytes_; }

  /// Troupe's own. Counts in-place changes, so that autograd can refuse a saved tensor that has
  /// changed.
  uint64_t version() const { return version_.load(std::memory_order_relaxed); }
  void mark_changed() { version_.fetch_add(1, std::memory_order_relaxed); }

  /// Troupe's own, for `Snapshots`. A later storage has a higher serial number.
  uint64_t serial() const { return serial_; }
  static uint64_t next_serial();
  bool is_pinned() const { return pins_ > 0; }
  void count_pins(int change) { pins_ += change; }

 private:
  Device device_;
  std::byte* data_;
  int64_t bytes_;
  uint64_t serial_;
  std::atomic<uint64_t> version_ = 0;
  std::atomic<int> pins_ = 0;
};

/// One device's allocator, in bytes.
struct MemoryStats {
  int64_t in_use = 0;  ///< Held by tensors.
  int64_t peak = 0;    ///< The most that was ever in use.
  int64_t cached = 0;  ///< Kept for reuse.
};

// Any thread may call these three.

MemoryStats memory_stats(Device device = {});

/// The bytes that this process could still allocate on the device; 0 if that is not known.
int64_t available_memory(Device device = {});

/// Gives the memory that is kept for reuse back to the system.
void release_cached_memory(Device device = {});

}  // namespace troupe
