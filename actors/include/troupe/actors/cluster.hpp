#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/node.hpp"

namespace troupe {

struct ClusterOptions {
  /// How many local node processes to start for each replica; 0 takes one per `threads` cores.
  int stages = 0;
  /// Running nodes to use instead.
  std::vector<HostPort> nodes;
  /// Hosts all `stages` in this process, each on a thread of its own.
  bool in_process = false;
  /// Compute threads per stage. 0 takes each node's own setting, or else shares each machine's
  /// cores among its stages.
  int threads = 0;
  /// For the driver's node and the local ones.
  NodeOptions node;
  /// Copies of a pipeline, which divide the nodes and each batch among them.
  int replicas = 1;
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
    int place = 0;          ///< Its position when the cluster was made. A successor inherits it.
    int place_on_host = 0;  ///< Likewise, among those whose addresses name the same host.

    TROUPE_FIELDS(node, address, name, is_local, place, place_on_host)
  };

  explicit Cluster(const ClusterOptions& options = {});
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  Node& node() { return *node_; }
  /// Those that are in service, in the order of their places.
  const std::vector<Worker>& workers() const { return workers_; }
  /// How many there are when none is lost.
  int size() const;
  const ClusterOptions& options() const { return options_; }

  // These are Troupe's own. A `Pipe` calls them, the first three from any thread.

  /// The latest node of every place, in service or not.
  std::vector<Worker> places() const;
  /// How the local process behind `node` ended; empty if it runs on or is not ours.
  std::string fate(NodeId node) const;
  /// Tries once to fill the place of a lost node: by killing and restarting a local one, or else
  /// by dialling its address. Blocks, and gives nothing if that fails.
  std::optional<Worker> reconnect(const Worker& lost, const std::stop_token& stop);
  /// Sets `workers()` to the latest nodes of these places. Local places are always in service.
  void set_in_service(const std::vector<Worker>& workers);

 private:
  struct Place;

  void join(Place& place);

  ClusterOptions options_;
  std::vector<Place> places_;
  std::unique_ptr<Node> node_;
  std::vector<Worker> workers_;
};

}  // namespace troupe
