#pragma once

// The processes that a launcher has started form a cluster. Each is a node, and rank 0 is also the
// driver.

#include <chrono>
#include <functional>
#include <map>

#include "cluster/launcher.hpp"
#include "troupe/actors/node.hpp"

namespace troupe {

struct LaunchOptions {
  Launch launch;
  std::vector<HostPort> rendezvous;  ///< As from `find_rendezvous`, and not empty.
  std::chrono::milliseconds startup{};
  NodeOptions node;
  /// The flags that all ranks must agree on, since only those of rank 0 take effect.
  std::map<std::string, std::string> job_flags;
};

/// On rank 0, waits for the others and calls `drive` with all the nodes' addresses, by rank. On any
/// other rank, serves until that call has ended. Throws a `NodeError` if they do not meet in time.
void run_launched(const LaunchOptions& options,
                  const std::function<void(std::vector<HostPort>)>& drive);

}  // namespace troupe
