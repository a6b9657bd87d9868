#pragma once

#include <map>
#include <vector>

#include "protocol/job.hpp"

namespace troupe::pipeline {

class TooFewNodes : public NodeError {
 public:
  using NodeError::NodeError;
};

/// The model's tensors, as a pipe with these options trains, loads and holds them.
Inventory inventory_under(const Model& model, const PipeOptions& options);

/// What the driver spends on backups at most, by default. Local stages share its memory, and most
/// often die for lack of that.
int64_t driver_backup_limit(const Inventory& inventory);

/// What a pipe is, wherever its stages run. Making one checks the user's options.
struct PipeSpec {
  PipeSpec(const ModelSpec& spec, const Model& model, const PipeOptions& options, int threads);

  /// The options are meant for the whole cluster. On a part of it, a schedule or cuts that do not
  /// suit the stages are chosen anew, and a model that does not fit is a `TooFewNodes`.
  Plan plan(const std::vector<Capacity>& stages, int replicas, bool is_whole_cluster) const;
  /// Checks the batch, and divides it into microbatches that have no autograd history.
  std::vector<Batch> split(const Batch& batch) const;

  Wiring wiring;
  Job job;                               ///< Without its driver, its mesh and its cuts.
  std::map<std::string, int> positions;  ///< In the inventory, by name.
  std::vector<Cost> costs;
  PlanOptions wishes;
  Devices devices;
  double clip;
};

/// `batch` without autograd history. If `differentiable`, its tensors keep `requires_grad`.
Batch detached(const Batch& batch, bool differentiable);

}  // namespace troupe::pipeline
