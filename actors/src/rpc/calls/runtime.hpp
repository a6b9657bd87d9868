#pragma once

#include <memory>
#include <mutex>

#include "rpc/protocol/mail.hpp"
#include "rpc/state/activity.hpp"
#include "rpc/state/actor_endings.hpp"
#include "rpc/state/contexts.hpp"
#include "rpc/state/executor.hpp"
#include "rpc/state/objects.hpp"
#include "rpc/state/pending_calls.hpp"
#include "rpc/state/scope.hpp"

namespace troupe::rpc {

/// All that a worker keeps between `init` and `join`. A runtime does not own the node, so it may
/// outlive the node, and be freed on any thread.
class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  explicit Runtime(Options settings);

  /// Starts the agent, and makes this the process's runtime.
  void start(Node& node, std::vector<Member> members, int rank);
  /// Fails what is in flight, and frees the objects and contexts.
  void stop();

  const Worker& self() const { return mail.worker(mail.rank()); }
  /// Throws if `parcel` is too large to send, and otherwise returns its size in bytes.
  int64_t check_limits(const Parcel& parcel) const;
  /// Has the agent look at the calls' deadlines.
  void set_alarm() const;
  void lose(int worker, const std::string& cause);

  const Options options;
  const std::shared_ptr<Activity> activity = std::make_shared<Activity>();
  Mail mail;
  Executor executor{options.concurrency, activity};
  PendingCalls calls;
  Contexts contexts{mail};
  Objects objects;
  const std::shared_ptr<ActorEndings> endings = std::make_shared<ActorEndings>();
  std::mutex stepping;  ///< Held while an `Optimizer` changes parameters.
};

/// The process's runtime. Throws an `Error` before `init` and after `join`.
std::shared_ptr<Runtime> runtime();
/// The same, but null instead of throwing.
std::shared_ptr<Runtime> runtime_if_any();

/// Whether the calling thread is in `Runtime::stop`.
bool is_stopping();

/// The actor that takes in all that the other workers send.
caf::actor spawn_agent(Exchange& exchange, std::shared_ptr<Runtime> runtime);

}  // namespace troupe::rpc
