#pragma once

#include <memory>
#include <string>
#include <vector>

#include "troupe/actors/node.hpp"

namespace troupe {

class NodeProcess;

struct ClusterOptions {
  /// How many local node processes to start; 0 takes one per `threads` cores.
  int stages = 0;
  /// Running nodes to use instead.
  std::vector<HostPort> nodes;
  /// Hosts all `stages` in this process, each on a thread of its own.
  bool in_process = false;
  /// Compute threads per stage. 0 takes each node's own setting, which is 1 for a local one.
  int threads = 0;
  /// For the driver's node and the local ones.
  NodeOptions node;
};

/// The stages that suit this machine, when each computes on `threads` threads.
int default_stage_count(int threads);

/// A driver's node, linked to the nodes that will do its work.
///
/// Local nodes are this same program run as `PROGRAM node`, so `main` must go through `troupe::run`
/// or `Program`. They end with the cluster, or with the driver however that ends.
class Cluster {
 public:
  /// A place for one stage.
  struct Worker {
    NodeId node = 0;
    HostPort address;       ///< Has no meaning for the driver's own node.
    std::string name;       ///< For messages: "node 127.0.0.1:7001 (process 4242)".
    bool is_local = false;  ///< This process, or one that it started.

    TROUPE_FIELDS(node, address, name, is_local)
  };

  explicit Cluster(const ClusterOptions& options = {});
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  Node& node() { return *node_; }
  const std::vector<Worker>& workers() const { return workers_; }
  int threads() const { return threads_; }

  /// How the local process behind `workers()[index]` ended; empty if it runs on or is not ours.
  std::string fate(size_t index) const;

 private:
  void join(const HostPort& address, const NodeProcess* process);

  std::vector<std::unique_ptr<NodeProcess>> processes_;
  std::unique_ptr<Node> node_;
  std::vector<Worker> workers_;
  int threads_;
};

}  // namespace troupe
