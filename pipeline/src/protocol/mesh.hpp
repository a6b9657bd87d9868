#pragma once

#include <climits>
#include <set>
#include <string>
#include <vector>

#include "troupe/actors/cluster.hpp"

namespace troupe::pipeline {

/// Which stage of which replica runs where. Stages are numbered through all the replicas:
///
///                  position 0   position 1   position 2
///     replica 0     stage 0      stage 1      stage 2
///     replica 1     stage 3      stage 4      stage 5
struct Mesh {
  int replicas = 1;
  std::vector<Cluster::Worker> workers;   ///< By stage.
  std::vector<Device> devices;            ///< By stage.
  std::vector<std::string> gpus;          ///< Each stage's GPU, by UUID; empty on the CPU.
  std::vector<std::string> link_domains;  ///< By stage; see `DeviceInfo`.

  TROUPE_FIELDS(replicas, workers, devices, gpus, link_domains)

  /// The deepest mesh that `workers` can fill, on the CPU. Workers that are left over are spares.
  /// With fewer workers than replicas, a worker hosts several stages.
  static Mesh over(const std::vector<Cluster::Worker>& workers, int replicas,
                   int most_depth = INT_MAX);

  int stages() const { return static_cast<int>(workers.size()); }
  /// The stages of one replica.
  int depth() const { return stages() / replicas; }
  int replica_of(int stage) const { return stage / depth(); }
  int position_of(int stage) const { return stage % depth(); }
  int stage_at(int replica, int position) const { return replica * depth() + position; }
  /// The stages that hold the same layers as `stage`, itself included, by replica.
  std::vector<int> replicas_of(int stage) const;

  std::set<NodeId> nodes() const;
  /// The first stage on `node`, or -1.
  int stage_on(NodeId node) const;
  /// How many stages share the host of `stage`, itself included, as far as addresses tell.
  int stages_on_host(int stage) const;
  bool is_local() const { return workers.front().is_local; }
  bool uses_gpus() const;
  bool uses_cpus() const;
  /// Whether the two stages compute on different GPUs that a communicator may join. A negative
  /// stage is the driver. Each must be the only stage of its process on a GPU, since an operation
  /// that waits can hold up every allocation in its process.
  bool links_gpus(int stage, int other) const;
  /// What the user should know of the way between its GPUs; empty if there is nothing.
  std::string describe_gpu_links() const;
  /// For messages: "stage 1, on node 10.0.0.2:7001".
  std::string describe(int stage) const;
};

}  // namespace troupe::pipeline
