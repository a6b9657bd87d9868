#pragma once

// Troupe's own: not part of the compatibility promise.
//
//     Tensor get() {
//       const std::scoped_lock lock(mutex);
//       return weights;
//     }
//
// This returns a handle, so the lock is gone before the caller can copy the elements. Within a
// `SnapshotScope` each new handle on earlier memory is therefore pinned: before another thread
// changes that memory in place, it copies the handle's elements aside.

#include <cstdint>
#include <memory>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

class [[nodiscard]] SnapshotScope {
 public:
  /// `own` is earlier memory that only the calling thread knows of, and so needs no pins.
  explicit SnapshotScope(const Tensors& own = {});
  SnapshotScope(const SnapshotScope&) = delete;
  SnapshotScope& operator=(const SnapshotScope&) = delete;
  ~SnapshotScope();

  /// In new host memory, the elements that `x` had when the calling thread took it, or when that
  /// last changed them itself. Undefined unless the thread's present scope has pinned `x`.
  static Tensor snapshot(const Tensor& x);
  /// The calling thread has waited for other threads' work, so their changes count as its own.
  static void catch_up();

  /// Call it before a change in place to `storage`.
  static void before_write(const Storage& storage);

 private:
  friend class Tensor;

  /// For the new handle `x`. `inherited` is that of the handle which it copies.
  std::shared_ptr<const Pin> pin(const Tensor& x,
                                 const std::shared_ptr<const Pin>& inherited) const;

  static inline thread_local const SnapshotScope* open_ = nullptr;

  const SnapshotScope* outer_;
  uint64_t id_;  // Storages with a lower serial number are the earlier ones.
  std::vector<const Storage*> own_;
  mutable bool has_pinned_ = false;
};

}  // namespace troupe
