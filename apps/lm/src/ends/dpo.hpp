#pragma once

#include "troupe/pipeline/loss.hpp"

namespace troupe::lm {

/// The function behind `dpo_loss`.
Loss preference_loss(const Batch& log_probabilities, const Batch& target);

}  // namespace troupe::lm
