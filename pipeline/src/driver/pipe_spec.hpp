#pragma once

#include <vector>

#include "protocol/job.hpp"

namespace troupe::pipeline {

class TooFewNodes : public NodeError {
 public:
  using NodeError::NodeError;
};

/// What a pipe is, wherever its stages run. Making one checks the user's options.
struct PipeSpec {
  PipeSpec(const ModelSpec& spec, const Model& model, const PipeOptions& options);

  /// Unless these are the stages that the options were meant for, a schedule or cuts that do not
  /// suit them are chosen anew, and a model that does not fit is a `TooFewNodes`.
  Plan plan(const std::vector<Capacity>& stages, int replicas, bool as_intended) const;

  Wiring wiring;
  Job job;  ///< Without its workers and its cuts.
  std::vector<Cost> costs;
  PlanOptions wishes;
  Devices devices;
  double clip;
};

}  // namespace troupe::pipeline
