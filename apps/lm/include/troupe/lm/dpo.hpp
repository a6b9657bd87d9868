#pragma once

// Direct preference optimization, by Rafailov and others (2023). A pair's log-odds are the
// log-probability of its chosen answer, less that of its rejected answer. Its loss is
//
//     -log sigmoid(beta (log-odds - the reference model's log-odds))

#include <vector>

#include "troupe/pipeline/data.hpp"

namespace troupe::lm {

/// For `PipeOptions::loss`, on microbatches from `pack_pairs`. It counts pairs, and reports
/// `reward_margin` and `reward_accuracy`.
inline constexpr auto dpo_loss = "dpo";

/// Each answer is a sample as for `PackedBatch::pack`, with its prompt.
struct PreferencePair {
  Example chosen, rejected;
  double reference_log_odds = 0;
};

/// One microbatch: its input and its target.
Example pack_pairs(const std::vector<PreferencePair>& pairs, double beta);

/// f64 [pairs], from a model's output for such a microbatch.
Tensor log_odds(const Tensor& log_probabilities, const Batch& target);

}  // namespace troupe::lm
