#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "rpc/calls/runtime.hpp"

namespace troupe::rpc {

/// Tensors that many actors are sent. Each worker that needs them asks their origin where to fetch
/// them, and the origin arranges those workers in a binary tree, in the order in which they ask:
///
///     origin ─▶ 1st ─┬─▶ 2nd ─┬─▶ 4th
///                    └─▶ 3rd  └─▶ 5th
///
/// A worker whose source fails turns to the origin. Any thread may call it.
class Broadcasts final : public Observer {
 public:
  explicit Broadcasts(Runtime& runtime) : runtime_(&runtime) {}

  /// All workers keep the tensors, which must never change, until the id's last owner is gone.
  std::shared_ptr<const Id> begin(Tensors tensors);
  /// The tensors, which are fetched unless this worker has them.
  Future<Tensors> fetch(Id broadcast);
  void end(Id broadcast);

  // For other workers.
  WorkerId assign_source(Id broadcast, WorkerId receiver);
  Future<Tensors> copy(Id broadcast);

  void on_change(const Worker& worker) override;
  void on_stop() override;

 private:
  struct Entry {
    Future<Tensors> tensors;
    std::vector<WorkerId> receivers;  ///< On the origin.
  };

  Entry& entry_of(Id broadcast);
  void fetch_from(WorkerId source, Id broadcast, const AnyPromise& promise);

  Runtime* runtime_;
  std::mutex mutex_;
  std::map<Id, Entry> entries_;
};

}  // namespace troupe::rpc
