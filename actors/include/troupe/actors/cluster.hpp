#pragma once

#include <filesystem>
#include <functional>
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
  /// Running nodes, one address on each line, in place of `nodes`. The cluster follows changes to
  /// the file, and goes on without the nodes that do not answer yet.
  std::filesystem::path nodes_file;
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
    int place = 0;          ///< In the order of their addition. A successor inherits it.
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

  /// Each `Pipe` moves layers onto the node as soon as it answers, between two steps. Both may be
  /// called from any thread, a pipe's callbacks included, and return at once. They throw an
  /// `InputError` if the cluster has started its nodes itself.
  void add_node(const HostPort& address);
  /// The node hands its state over as the next step begins, and is then free for other jobs.
  void remove_node(const HostPort& address);

  // These are Troupe's own. A `Pipe` calls them, all but the last from any thread.

  /// The latest node of every place that there has been, in service or not.
  std::vector<Worker> places() const;
  /// How the local process behind `node` ended; empty if it runs on or is not ours.
  std::string fate(NodeId node) const;
  /// Tries once to fill the place of a lost node: by killing and restarting a local one, or else
  /// by dialling its address. Blocks, and throws if that fails.
  Worker reconnect(const Worker& lost, const std::stop_token& stop);

  /// The places that have not been removed. A `problem` is one with the file of nodes.
  using Listener =
      std::function<void(const std::vector<Worker>& listed, const std::string& problem)>;
  /// Calls `listener` now, and after each change until the result is destroyed.
  [[nodiscard]] std::shared_ptr<void> subscribe(Listener listener);
  std::vector<Worker> listed() const;

  /// Sets `workers()` to the latest nodes of these places. Local places are always in service.
  void set_in_service(const std::vector<Worker>& workers);

 private:
  struct Place;
  struct Places;

  void start_local_nodes();
  void dial_nodes();
  void join(Place& place);
  void change_list(const std::function<void(std::vector<HostPort>&)>& change);

  ClusterOptions options_;
  std::unique_ptr<Places> places_;
  std::unique_ptr<Node> node_;
  std::vector<Worker> workers_;
};

}  // namespace troupe
