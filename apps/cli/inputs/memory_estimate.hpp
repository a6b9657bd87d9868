#pragma once

#include <cstdint>
#include <vector>

#include "inputs/recipe.hpp"
#include "troupe/pipeline/memory.hpp"

namespace troupe::cli {

/// The most bytes that each process of a run has resident. For a stage on a GPU, it is the bytes of
/// its tensors there.
struct MemoryEstimate {
  int64_t driver = 0;
  std::vector<int64_t> stages;  ///< Of one replica.
};

/// What the driver holds of the stages' state, which it does for local nodes and for a lone one.
int64_t backup_bytes_of(const Recipe& recipe);

/// Estimates a run's memory, from its heaviest batches.
class MemoryEstimator {
 public:
  /// `recipe` must outlive the estimator.
  explicit MemoryEstimator(const Recipe& recipe);

  MemoryEstimate estimate(const Plan& plan, Recompute recompute) const;
  /// The same for batches without tokens, which leaves the weights and their optimizer.
  MemoryEstimate without_activations(const Plan& plan) const;
  Footprints largest_microbatch() const;

 private:
  using Microbatches = std::vector<lm::Workload>;

  MemoryEstimate estimate(const Plan& plan, Recompute recompute,
                          const std::vector<Microbatches>& batches) const;

  const Recipe* recipe_;
  std::vector<Microbatches> heaviest_;
  int64_t driver_;
};

}  // namespace troupe::cli
