#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/inventory.hpp"
#include "model/wiring.hpp"
#include "protocol/mesh.hpp"
#include "troupe/pipeline/pipe.hpp"

namespace troupe::pipeline {

/// Everything about a `Pipe` that is fixed when it is deployed. The replicas' jobs differ only in
/// `placement`.
struct Job {
  Address driver;      ///< Its name is unique.
  uint64_t epoch = 0;  ///< The first. With the driver's name, it names the job's actors.
  uint64_t run = 0;    ///< Names the state on the nodes. A driver that resumes has the same.
  Mesh mesh;
  int threads = 0;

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

  TROUPE_FIELDS(driver, epoch, run, mesh, threads, model, inventory, placement, balance, loss,
                groups, seed, recompute, graphs, precision)

  /// Its position in `groups`.
  size_t group_of(const TensorInfo& tensor) const;

  int first_layer(int partition) const;
  /// The loss is in the last partition. For `Wiring::driver`, both give that again.
  int partition_of(int layer) const;
  int stage_of(int layer) const;
  /// The stages that hold a copy of the tensor, in order.
  std::vector<int> stages_of(const TensorInfo& tensor) const;

  Address stage_address(int stage) const;
  Address ring_address(int stage) const;
  Address partition_address(int partition) const;
  /// The actor at one end of a wire: a partition, or the driver.
  Address address_of(int layer) const;
};

/// The name of a stage's actor on its node.
std::string stage_name(const Address& driver, uint64_t epoch, int stage);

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

  uint64_t session = 0;  ///< Names the layers' caches, for `Pipe::predict_cached`; otherwise 0.

  TROUPE_FIELDS(epoch, id, replica, microbatches, training, with_loss, for_backward, ends_step,
                step, earlier_microbatches, session)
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
