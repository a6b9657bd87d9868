#pragma once

#include "troupe/lm/architecture.hpp"
#include "troupe/lm/config.hpp"
#include "troupe/pipeline/model.hpp"

namespace troupe::lm {

/// The layers of `spec`, which may be fewer blocks than `config` has.
Model model_of(const ModelConfig& config, const Architecture& spec);

}  // namespace troupe::lm
