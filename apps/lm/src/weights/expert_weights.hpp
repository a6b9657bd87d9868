#pragma once

// The experts of a block share one matrix [experts * out, in] for each projection. Files have a
// matrix for each part of each expert, or else one tensor [experts, out, in].

#include <vector>

#include "troupe/lm/config.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe::lm {

/// The matrices one below the other. They have one shape, and each is read when its rows are.
LazyTensor stacked_rows(std::vector<LazyTensor> matrices);

/// From either stored form.
void join_experts(Weights& weights, const ModelConfig& config);

/// To a matrix for each part of each expert, which is the form that most tools read. Read in the
/// order of their names, on one thread, these hold one block's experts in memory at a time.
void split_experts(Weights& weights, const ModelConfig& config);

}  // namespace troupe::lm
