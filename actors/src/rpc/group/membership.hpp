#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cluster/child_process.hpp"
#include "rpc/calls/runtime.hpp"
#include "rpc/group/assembly.hpp"

namespace troupe::rpc {

/// This process's membership in the group, from `init` to `join`. It owns the node, and the worker
/// processes that this process started.
class Membership {
 public:
  /// Returns once this worker is linked to all the others, which may not be ready for calls yet.
  Membership(const Options& options, const Placement& place);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  /// Gives the calls that are still running three seconds to end, and then abandons them.
  ~Membership();

  void barrier();
  /// As `rpc::join`. The workers that this one started have ended when it returns.
  std::vector<std::string> join();

 private:
  Member listen(const HostPort& address, int rank);
  std::vector<Member> convene(const Placement& place);
  std::vector<Member> enlist(const Placement& place);

  std::shared_ptr<Runtime> runtime_;
  std::map<int, ChildProcess> children_;  // By rank.
  std::unique_ptr<Node> node_;
  std::mutex assembly_mutex_;
  std::unique_ptr<Assembly> assembly_;
};

}  // namespace troupe::rpc
