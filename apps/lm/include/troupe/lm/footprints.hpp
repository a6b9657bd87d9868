#pragma once

#include "troupe/lm/models.hpp"
#include "troupe/pipeline/memory.hpp"

namespace troupe::lm {

/// What each layer needs to train in fp32 on a packed microbatch, for `peak_tensor_bytes`.
Footprints training_footprints(const ModelConfig& config, const Workload& microbatch,
                               Device device = {});

}  // namespace troupe::lm
