#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "fault.hpp"
#include "scopes.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe::gpu {

class Block;
class Queue;

/// Elements in memory that a device can reach.
template <class T>
struct Span {
  T* data;
  int64_t size;
};

/// One launch on a device's current stream, of a kernel or of a library's call. Every address that
/// the launch uses must come from this object, which notes the blocks behind them. So memory is
/// never reused too early, and a graph keeps alive all that it touches.
class Work {
 public:
  struct Access {
    Span<const std::byte> bytes;
    bool writes;
  };

  explicit Work(Device device);

  /// From a view's first element to its last. Null for a tensor that is undefined.
  template <class T>
  Span<const T> reads(const Tensor& x) {
    return as<const T>(declare(x, false));
  }
  template <class T>
  Span<T> writes(const Tensor& x) {
    return as<T>(declare(x, true));
  }
  /// Pinned memory for this launch alone.
  std::byte* staging(int64_t bytes);
  /// Device memory for this launch alone; null for no bytes.
  void* workspace(int64_t bytes);
  Fault* fault();
  /// Keeps a library's plan for as long as a graph may run this launch.
  void hold(std::shared_ptr<const void> plan);

  cudaStream_t stream() const;
  int device() const;
  int processors() const;
  const std::vector<Access>& accesses() const { return accesses_; }

  /// In a rehearsal, handles and plans are made and nothing is launched.
  bool is_rehearsal() const;
  /// Has a rehearsal launch this after all, with zeroed scratch memory in place of every tensor. A
  /// library may set itself up at a plan's first run, in ways that a capture forbids.
  void run_on_scratch() { is_on_scratch_ = true; }
  bool is_skipped() const { return is_rehearsal() && !is_on_scratch_; }
  /// Throws during a capture, where making `what` would call CUDA in ways that it forbids.
  void expect_may_create(std::string_view what) const;

 private:
  template <class T>
  static Span<T> as(Span<std::byte> bytes) {
    return {reinterpret_cast<T*>(bytes.data), bytes.size / static_cast<int64_t>(sizeof(T))};
  }

  Span<std::byte> declare(const Tensor& x, bool writes);
  Span<std::byte> scratch_for(const Tensor& x);
  void use(const std::shared_ptr<Block>& block);

  UseDevice use_device_;
  Queue& queue_;
  bool is_on_scratch_ = false;
  std::vector<Access> accesses_;
  std::vector<std::shared_ptr<const void>> temporaries_;
};

}  // namespace troupe::gpu
