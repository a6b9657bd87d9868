#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "rpc/protocol/mail.hpp"
#include "rpc/state/context_state.hpp"

namespace troupe::rpc {

/// The contexts that this worker has a part in. A context's creator learns of every other worker
/// that takes part, and tells each when the context ends. Any thread may call it.
class Contexts {
 public:
  explicit Contexts(Mail& mail) : mail_(&mail) {}

  std::shared_ptr<ContextState> create();
  /// For a call from `caller`. Null if `id` is 0, or the context is known to have ended.
  std::shared_ptr<ContextState> enter(Id id, WorkerId caller);
  /// Null if there is none.
  std::shared_ptr<ContextState> find(Id id) const;

  /// On the creator: notes that `worker` takes part in the context. If the context has ended
  /// meanwhile, that worker is told so.
  void note_member(Id id, WorkerId worker);
  void end(Id id);
  /// Ends the contexts whose creators are no longer live.
  void end_lost();
  int64_t count() const;

 private:
  struct Entry {
    std::shared_ptr<ContextState> state;
    std::set<WorkerId> members;
  };

  Mail* mail_;
  mutable std::mutex mutex_;
  std::map<Id, Entry> entries_;
};

}  // namespace troupe::rpc
