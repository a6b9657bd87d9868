#pragma once

#include <string>

#include "text/json.hpp"
#include "troupe/lm/config.hpp"

namespace troupe::lm {

/// What PEFT's adapter_config.json says.
struct Adapter {
  Lora lora;
  std::string base;  ///< A folder, or a name on the Hub with any "@revision".
};

Adapter parse_adapter(const Json& json);

std::string format_adapter(const ModelConfig& config, const std::string& base);

}  // namespace troupe::lm
