#pragma once

// Troupe's own: not part of the compatibility promise.
//
//     Tensor get() {
//       const std::scoped_lock lock(mutex);
//       return weights;
//     }
//
// This function returns a handle, so the lock is released before the caller can copy the elements,
// and another thread may change them in between. The cure is copy-on-write. While a task, such as a
// remote call, runs in a `SnapshotScope`, each new handle that it makes on memory older than the
// task is *pinned*. Before a writer outside the task changes that memory in place, the writer
// copies the pinned handle's elements aside.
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
  /// `own` lists older tensors that only the task knows of, whose memory therefore needs no pins.
  explicit Snapshots(const Tensors& own = {});
  Snapshots(const Snapshots&) = delete;
  Snapshots& operator=(const Snapshots&) = delete;
  ~Snapshots();

  /// Identifies the task across processes.
  uint64_t key() const;

  /// A copy in host memory of `x`'s elements as the calling thread's task sees them. Undefined
  /// unless that task has pinned `x`.
  static Tensor of(const Tensor& x);
  /// Call this when the calling thread's task has waited for work that it started. From then on the
  /// task sees what that work wrote.
  static void catch_up();

  // Call these before a change in place to `storage`, and before `set_data` takes a tensor off it.
  static void before_write(const Storage& storage);
  static void before_move(const Storage& storage);

 private:
  friend class Tensor;

  /// The pin for the new handle `x`, or null if it needs none. `inherited` is the pin of the handle
  /// that `x` was copied from.
  std::shared_ptr<const Pin> pin(const Tensor& x, const std::shared_ptr<const Pin>& inherited);

  uint64_t serial_;  // Storages with a lower serial number are older than the task.
  std::vector<const Storage*> own_;
  std::atomic<bool> has_pinned_ = false;
};

/// Says which task the calling thread works for, until the scope ends.
class [[nodiscard]] SnapshotScope {
 public:
  /// Without a `task`, nothing is pinned. `ancestors` are the keys of the tasks that led to this
  /// work.
  SnapshotScope(std::shared_ptr<Snapshots> task, std::vector<uint64_t> ancestors)
      : task_(std::move(task)),
        ancestors_(std::move(ancestors)),
        outer_(std::exchange(open_, this)) {}
  SnapshotScope(const SnapshotScope&) = delete;
  SnapshotScope& operator=(const SnapshotScope&) = delete;
  ~SnapshotScope() { open_ = outer_; }

  /// The calling thread's innermost scope, or null.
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
