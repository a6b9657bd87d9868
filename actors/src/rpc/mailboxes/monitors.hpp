#pragma once

#include <map>
#include <mutex>

#include "rpc/mailboxes/mailbox.hpp"

namespace troupe::rpc {

inline constexpr auto was_stopped = "it was stopped";

/// CAF's exit reason for an ending, and back.
caf::error exit_reason_of(const Ending& ending);
Ending ending_from(const caf::error& reason);
/// Whether it comes from an actor that was stopped, rather than orders a stop. Links ignore it.
bool is_orderly_stop(const caf::error& reason);

/// Lets CAF's monitors and links reach across workers. Any thread may call it.
class Monitors {
 public:
  explicit Monitors(Runtime& runtime) : runtime_(&runtime) {}

  /// An actor of this worker that ends when `instance` does, and for the same reason: that actor
  /// itself, or else a proxy. The loss of its worker counts as a failure.
  caf::actor stand_in(const Instance& instance);

  /// Kills the instance of `child` when `parent` ends. `unbind` undoes that, so that a parent does
  /// not keep a record of every child that it has had.
  void bind(Mailbox& child, Id instance, const Instance& parent);
  static void unbind(const caf::actor_addr& parent, Id instance);

 private:
  Runtime* runtime_;
  std::mutex mutex_;
  std::map<Id, caf::actor> proxies_;
};

}  // namespace troupe::rpc
