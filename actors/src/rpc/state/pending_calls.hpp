#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "rpc/protocol/mail.hpp"
#include "rpc/state/activity.hpp"

namespace troupe::rpc {

class ContextState;

/// This worker's unanswered calls. Each ends with its reply or the loss of its callee, of which
/// CAF's own requests would not hear. For flow control, the calls to one
/// callee at one level of nesting share a *window* of bytes. Any thread may call it.
class PendingCalls {
 public:
  /// The size of a window. Each call counts its own bytes plus `bytes_per_call`.
  static constexpr int64_t window_bytes = 64 << 20;
  static constexpr int64_t bytes_per_call = 4 << 10;

  struct Entry {
    Activity::Token token;  ///< Null if `join` is not to wait for it.
    AnyPromise promise;
    WorkerId callee = 0;
    std::string description;  ///< "'add' on worker1".
    int64_t level = 0;
    int64_t cost = 0;
    std::shared_ptr<ContextState> context;
    std::vector<Token> references;  ///< The references that the call carries.
  };

  explicit PendingCalls(const Mail& mail) : mail_(&mail) {}

  /// With `waits`, blocks until the window has room, or the call's future has failed. If the callee
  /// is lost, it adds nothing, and returns the error that the caller must fail the call with.
  [[nodiscard]] std::exception_ptr add(Id id, Entry entry, bool waits);
  /// Removes and returns a call. Empty if the call has been removed already.
  std::optional<Entry> take(Id id);
  void make_room(Id id);

  /// Nobody waits for the call any more, so `join` need not. It keeps its share of the window,
  /// since the callee is still running it.
  void abandon(Id id);
  /// Fails the calls to workers that are no longer live.
  void fail_lost();

  int64_t count() const;
  /// The descriptions of the calls that `join` waits for, oldest first; or of those to one callee.
  std::vector<std::string> awaited(std::optional<WorkerId> callee = {}) const;

 private:
  bool has_room_for(const Entry& entry) const;
  void release(Entry& entry);
  std::exception_ptr loss_of(const Entry& entry) const;

  const Mail* mail_;
  mutable std::mutex mutex_;
  std::map<Id, Entry> entries_;
  std::map<std::pair<WorkerId, int64_t>, int64_t> windows_;  // Bytes in use, by callee and level.
  std::optional<AnyPromise> room_made_;                      // For the threads that wait.
};

}  // namespace troupe::rpc
