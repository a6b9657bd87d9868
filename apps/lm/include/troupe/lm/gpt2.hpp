#pragma once

#include "troupe/lm/models.hpp"

namespace troupe::lm {

/// A config is a GPT-2's unless its family says otherwise.
using Gpt2Config = ModelConfig;

}  // namespace troupe::lm
