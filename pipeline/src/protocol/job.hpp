#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "model/inventory.hpp"
#include "model/wiring.hpp"
#include "troupe/pipeline/pipe.hpp"

namespace troupe::pipeline {

/// Everything about a `Pipe` that is fixed when it is deployed. Stages are numbered through all the
/// replicas, whose jobs differ only in `placement`.
struct Job {
  Address coordinator;  ///< Its name is unique, and begins the name of each of the job's actors.
  std::vector<Cluster::Worker> workers;  ///< By stage.
  int replicas = 1;
  int threads = 0;
  std::vector<Device> devices;     ///< By stage.
  std::vector<std::string> uuids;  ///< Likewise. They tell which stages share a GPU.

  ModelSpec model;
  Inventory inventory;
  std::vector<int> placement;  ///< The stage of each partition.
  std::vector<int> balance;    ///< The layers of each partition.

  std::string loss;
  std::vector<ParameterGroup> groups;  ///< The last one matches every name.
  uint64_t seed = 0;
  Recompute recompute = Recompute::never;
  bool graphs = false;
  Precision precision = Precision::fp32;

  TROUPE_FIELDS(coordinator, workers, replicas, threads, devices, uuids, model, inventory,
                placement, balance, loss, groups, seed, recompute, graphs, precision)

  /// The stages of one replica.
  int depth() const { return static_cast<int>(workers.size()) / replicas; }
  /// The stages that hold the same layers as this one, itself included, by replica.
  std::vector<int> peers_of(int stage) const;
  std::set<NodeId> nodes() const;
  /// Its position in `groups`.
  size_t group_of(const TensorInfo& tensor) const;

  int first_layer(int partition) const;
  /// The loss is in the last partition. For `Wiring::driver`, both give that again.
  int partition_of(int layer) const;
  int stage_of(int layer) const;
  /// The stages that hold a copy of the tensor, in order.
  std::vector<int> stages_of(const TensorInfo& tensor) const;
  /// Whether the two compute on different GPUs. Either may be `Wiring::driver`.
  bool on_two_gpus(int stage, int other) const;

  Address stage_address(int stage) const;
  Address port_address(int stage) const;
  Address ring_address(int stage) const;
  Address partition_address(int partition) const;
  /// The actor at one end of a wire: a partition, or the coordinator.
  Address address_of(int layer) const;
};

/// One trip of a replica's share of a batch through its stages.
struct Pass {
  uint64_t epoch = 0;
  uint64_t id = 0;
  int replica = 0;
  int microbatches = 0;
  bool training = false;
  bool with_loss = false;  ///< Otherwise the output goes to the driver, and its gradient returns.
  bool for_backward = false;  ///< Whether to keep what a backward pass needs.
  bool ends_step = false;     ///< No gradients will be added after its own.

  // For the random keys.
  int64_t step = 0;
  int earlier_microbatches = 0;

  TROUPE_FIELDS(epoch, id, replica, microbatches, training, with_loss, for_backward, ends_step,
                step, earlier_microbatches)
};

/// The gradient that one use of a tied weight has gathered; undefined if it has none.
struct TiedTerm {
  int tensor = 0;
  int use = 0;
  Tensor gradient;
  Tensor rows;  ///< If defined, `gradient` holds only these, as in a `RowGradient`.
  TROUPE_FIELDS(tensor, use, gradient, rows)
};

struct SquaredNorm {
  int tensor = 0;
  double value = 0;
  TROUPE_FIELDS(tensor, value)
};

/// Whether a parameter's name fits a pattern with the shell's wildcards.
bool matches(const std::string& pattern, const std::string& name);

}  // namespace troupe::pipeline
