#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "rpc/protocol/group_messages.hpp"
#include "rpc/worker/node_platform.hpp"
#include "rpc/worker/placement.hpp"

namespace troupe::rpc {

/// This process as a worker, from `init` to `join`. It owns the node.
class WorkerProcess {
 public:
  explicit WorkerProcess(const Options& options);
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  /// Gives the calls that are still running three seconds to end, and then abandons them.
  ~WorkerProcess();

  /// Null before `init` and after `join`.
  static std::shared_ptr<WorkerProcess> current();
  static void set_current(std::shared_ptr<WorkerProcess> process);

  /// Returns once this worker belongs to the group.
  void enter(const Placement& place);
  /// As `rpc::join`. The workers that this one started have ended when it returns.
  std::vector<std::string> join();
  Node& node() const { return *node_; }

 private:
  Member listen(const HostPort& address, int rank);
  void convene(const Placement& place);
  void enlist(const Placement& place);
  void await_children(JobOutcome& outcome);

  std::unique_ptr<Node> node_;
  std::shared_ptr<NodePlatform> platform_;
  std::shared_ptr<Runtime> runtime_;
  std::mutex joining_;
};

/// The result of `join`.
std::vector<std::string> describe(const JobOutcome& outcome);

}  // namespace troupe::rpc
