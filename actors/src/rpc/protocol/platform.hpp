#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "rpc/protocol/messages.hpp"

namespace troupe::rpc {

using Time = std::chrono::steady_clock::time_point;

/// All that a worker needs from outside: links, threads, a clock and processes. A real worker has
/// them from its node, and a simulated one from the testing library. Any thread may call it. After
/// `close`, messages are dropped.
class Platform {
 public:
  /// Runs the tasks that it is given, in order. They may block.
  using Thread = std::shared_ptr<std::function<void(std::function<void()>)>>;

  virtual ~Platform() = default;
  virtual void close() = 0;

  virtual NodeId node() const = 0;
  /// Sends to this worker's agent, and to another's.
  virtual void deliver(std::string_view type, caf::message message) = 0;
  virtual void post(NodeId to, std::string_view type, Parcel parcel, Id ticket) = 0;
  /// Links to a node, unless it is linked already. It blocks, and throws if that fails.
  virtual void connect(NodeId node, const HostPort& address) = 0;
  virtual void disconnect(NodeId node, const std::string& cause) = 0;
  /// Sends the agent a `NodeLost` when the link ends.
  virtual void watch(NodeId node) = 0;

  virtual Time now() const = 0;
  /// Sends the agent an `Alarm`.
  virtual void wake_in(Duration delay) = 0;

  /// Only for code that runs on an actor or on one of these threads, which the system outlives.
  virtual caf::actor_system& system() = 0;
  virtual Thread new_thread() = 0;
  /// Whether a detached actor gets a thread from CAF.
  virtual bool detaches_actors() const = 0;
  /// Called before a thread waits for `future`. Returns true if it has done the waiting itself.
  virtual bool wait(const AnyFuture& future, std::optional<Duration> limit) = 0;

  /// On rank 0: starts a worker, in place of the one that it started for that rank before.
  virtual void start_worker(int rank) = 0;
  /// How that worker has ended; empty if it runs on.
  virtual std::string fate_of(int rank) = 0;

  /// One line for the user.
  virtual void log(const std::string& line) = 0;
};

}  // namespace troupe::rpc
