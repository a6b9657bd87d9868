#pragma once

// Troupe's own: not part of the compatibility promise.
//
//     Tensor get() {
//       const std::scoped_lock lock(mutex);
//       return weights;
//     }
//
// This returns a handle, so the lock is gone before the caller can copy the elements. Each new
// handle that such a task makes on earlier memory is therefore pinned: before a stranger changes
// that memory in place, it copies the handle's elements aside.
//
//     The writer is                               The task's result has
//     the task, or a thread started since         the new elements
//     work that the task has started              the new elements, once the task has waited
//     any other                                   the old elements

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// The pins of one task, such as a remote call with its continuations.
class Snapshots {
 public:
  /// `own` is earlier memory that only the task knows of, and so needs no pins.
  explicit Snapshots(const Tensors& own = {});
  Snapshots(const Snapshots&) = delete;
  Snapshots& operator=(const Snapshots&) = delete;
  ~Snapshots();

  /// Names the task, in any process.
  uint64_t key() const;

  /// In new host memory, the elements that `x` has for the calling thread's task. Undefined unless
  /// that has pinned `x`.
  static Tensor of(const Tensor& x);
  /// The calling thread's task has waited for work that it started.
  static void catch_up();

  // Call these before a change in place to `storage`, and before `set_data` takes a tensor off it.
  static void before_write(const Storage& storage);
  static void before_move(const Storage& storage);

 private:
  friend class Tensor;

  /// For the new handle `x`. `inherited` is that of the handle which it copies.
  std::shared_ptr<const Pin> pin(const Tensor& x, const std::shared_ptr<const Pin>& inherited);

  uint64_t serial_;  // Storages with a lower serial number are the earlier ones.
  std::vector<const Storage*> own_;
  std::atomic<bool> has_pinned_ = false;
};

/// Says for whom the calling thread works, until the scope ends.
class [[nodiscard]] SnapshotScope {
 public:
  /// Without a `task`, nothing is pinned. `ancestors` are the keys of those that led to this work.
  SnapshotScope(std::shared_ptr<Snapshots> task, std::vector<uint64_t> ancestors)
      : task_(std::move(task)),
        ancestors_(std::move(ancestors)),
        outer_(std::exchange(open_, this)) {}
  SnapshotScope(const SnapshotScope&) = delete;
  SnapshotScope& operator=(const SnapshotScope&) = delete;
  ~SnapshotScope() { open_ = outer_; }

  /// The calling thread's, or null.
  static const SnapshotScope* current() { return open_; }
  const std::shared_ptr<Snapshots>& task() const { return task_; }
  const std::vector<uint64_t>& ancestors() const { return ancestors_; }

 private:
  static inline thread_local const SnapshotScope* open_ = nullptr;

  std::shared_ptr<Snapshots> task_;
  std::vector<uint64_t> ancestors_;
  const SnapshotScope* outer_;
};

}  // namespace troupe
