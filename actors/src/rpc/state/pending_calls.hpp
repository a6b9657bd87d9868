#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "rpc/protocol/messages.hpp"
#include "rpc/state/activity.hpp"

namespace troupe::rpc {

class ContextState;

/// The time point `time` from now, clamped so that the clock cannot overflow.
inline std::chrono::steady_clock::time_point deadline_after(Duration time) {
  return std::chrono::steady_clock::now() + std::clamp<Duration>(time, {}, std::chrono::years(100));
}

/// This worker's unanswered calls. Each ends with its reply, its deadline or the loss of its
/// callee; CAF's own requests would know only the first two. For flow control, the calls to one
/// callee at one level of nesting share a *window* of bytes. Any thread may call it.
class PendingCalls {
 public:
  using Clock = std::chrono::steady_clock;

  /// The size of a window. Each call counts its own bytes plus `bytes_per_call`.
  static constexpr int64_t window_bytes = 64 << 20;
  static constexpr int64_t bytes_per_call = 4 << 10;

  struct Entry {
    Activity::Token token;  ///< Null if `join` is not to wait for it.
    AnyPromise promise;
    int callee = 0;
    std::string description;  ///< "'add' on worker1".
    int64_t level = 0;
    int64_t cost = 0;
    std::optional<Clock::time_point> deadline;
    std::shared_ptr<ContextState> context;
    std::vector<Token> references;  ///< The references that the call carries.
  };

  /// With `waits`, blocks until the window has room. Throws a `TimeoutError` if the deadline
  /// passes first. Returns false, having failed the call, if its callee is lost.
  bool add(Id id, Entry entry, bool waits);
  /// Removes and returns a call. Empty if the call has been removed already.
  std::optional<Entry> take(Id id);
  void make_room(Id id);

  /// Fails the calls whose deadlines have passed, and returns the next deadline. Those calls keep
  /// their share of the window, since the callee is still running them.
  std::optional<Clock::time_point> expire();
  /// Fails the calls to `callee`, present and future.
  void lose(int callee, const std::string& cause);

  int64_t count() const;

 private:
  void release(Entry& entry);

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Id, Entry> entries_;
  std::map<std::pair<int, int64_t>, int64_t> windows_;  // Bytes in use, by callee and level.
  std::set<std::pair<Clock::time_point, Id>> deadlines_;
  std::map<int, std::string> lost_;
};

}  // namespace troupe::rpc
