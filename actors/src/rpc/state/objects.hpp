#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "rpc/protocol/messages.hpp"

namespace troupe::rpc {

/// Distributed reference counting: the objects that this worker owns, each with the holds that keep
/// it alive. Any thread may call it.
///
/// A worker that passes a reference on tells the owner of the new hold before it drops its own
/// hold, over the same link. So while any hold exists, the owner knows of at least one. Other
/// messages may arrive out of order: a hold's drop before its addition, or any message before the
/// object's first hold. An object is *named* once that first hold has arrived from its *maker*, the
/// worker that made its id.
class Objects {
 public:
  struct Hooks {
    /// Called when a message refers to an object that its maker has not named yet. Must lead to a
    /// call of `settle`, once all that the maker has sent so far has arrived.
    std::function<void(Id object)> ask_maker;
    /// Takes what may be the last pointer to an object, whose destructor may do anything.
    std::function<void(AnyFuture)> dispose;
    std::function<bool(WorkerId)> is_live = [](WorkerId) { return true; };
  };

  explicit Objects(Hooks hooks) : hooks_(std::move(hooks)) {}

  void add_hold(const Token& token, WorkerId holder);
  void drop_hold(const Token& token);

  /// The promise that the code which makes the object fulfils. Empty if nobody holds the object.
  std::optional<AnyPromise> begin(Id object);
  AnyFuture find(Id object);
  /// Gives up on the object unless its maker has named it by now.
  void settle(Id object);

  void lose(WorkerId worker, const std::string& cause);
  void clear();
  int64_t count() const;

 private:
  struct Entry {
    AnyPromise promise;
    bool is_named = false;  ///< Its first hold has been added.
    bool is_begun = false;
    std::map<Id, WorkerId> holders;
    std::set<Id> dropped_early;
  };

  void update(Id object, const std::function<void(Entry&)>& change);
  void discard(Entry entry) const;

  Hooks hooks_;
  mutable std::mutex mutex_;
  std::map<Id, Entry> entries_;
};

/// Fails the making of an object. `object` is empty if nobody holds the object any more.
void fail_object(const std::optional<AnyPromise>& object, const std::exception_ptr& error);

}  // namespace troupe::rpc
