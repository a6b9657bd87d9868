#pragma once

#include <string>

#include "text/json.hpp"
#include "troupe/lm/config.hpp"

namespace troupe::lm {

/// From a config.json. What is left out takes the defaults of `transformers`.
ModelConfig parse_config(Json json);

/// `original` with `config`'s settings written over it.
std::string format_config(const ModelConfig& config, Json original);

}  // namespace troupe::lm
