#pragma once

#include <memory>
#include <mutex>

#include "rpc/calls/tracer.hpp"
#include "rpc/protocol/mail.hpp"
#include "rpc/state/activity.hpp"
#include "rpc/state/contexts.hpp"
#include "rpc/state/executor.hpp"
#include "rpc/state/gpu_routes.hpp"
#include "rpc/state/objects.hpp"
#include "rpc/state/pending_calls.hpp"
#include "rpc/state/scope.hpp"
#include "rpc/state/timers.hpp"

namespace troupe::rpc {

class Broadcasts;
class Channels;
class Directory;
class Group;
class Mailboxes;
class Monitors;

/// Hears of changes in the group, on the agent's thread, and of the worker's own end.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void on_change(const Worker& worker) = 0;
  virtual void on_stop() = 0;
};

/// All that a worker keeps between `init` and `join`. It may outlive its node, and be freed on any
/// thread. A simulation has many in one process.
class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  Runtime(Options settings, std::shared_ptr<Platform> outside);

  /// Fails what is in flight, ends the actors, and frees the objects and contexts.
  void stop();
  bool is_stopped() const { return is_stopped_; }

  Worker self() const { return mail.worker(mail.self()); }
  /// Throws if `parcel` is too large to send, and otherwise returns its size in bytes.
  int64_t check_limits(const Parcel& parcel) const;
  /// Null if there is none.
  const DeviceMap* device_map_for(WorkerId callee) const;
  void run_on_agent(std::function<void()> task) const;
  /// A line on standard error, unless the worker is ending.
  void log(const std::string& line) const;

  void add_observer(std::weak_ptr<Observer> observer);
  /// For the agent, once `mail` has the worker's new state.
  void announce(const Worker& worker);

  const Options options;
  const std::shared_ptr<Platform> platform;
  const std::shared_ptr<Activity> activity = std::make_shared<Activity>();
  Mail mail{*platform};
  Timers timers{*platform};
  Executor executor{*platform, options.concurrency, activity};
  PendingCalls calls{mail};
  Contexts contexts{mail};
  Objects objects;
  GpuRoutes gpu_routes;
  Tracer tracer{mail, timers};
  std::mutex stepping;  ///< Held while an `Optimizer` changes parameters.

  // The parts that are built on calls. `make_worker` adds them.
  std::shared_ptr<Broadcasts> broadcasts;
  std::shared_ptr<Channels> channels;
  std::shared_ptr<Mailboxes> mailboxes;
  std::shared_ptr<Monitors> monitors;
  std::shared_ptr<Directory> directory;
  std::shared_ptr<Group> group;

 private:
  std::vector<std::shared_ptr<Observer>> observers();

  std::atomic<bool> is_stopped_ = false;
  std::mutex observers_mutex_;
  std::vector<std::weak_ptr<Observer>> observers_;
};

/// The worker that the calling thread works for: that of its `UseRuntime`, or else the process's
/// own. Throws an `Error` before `init` and after `join`.
std::shared_ptr<Runtime> runtime();
/// The same, but null instead of throwing.
std::shared_ptr<Runtime> runtime_if_any();
void set_process_runtime(std::shared_ptr<Runtime> runtime);

/// Whether the calling thread is in `Runtime::stop`.
bool is_stopping();

}  // namespace troupe::rpc
