#pragma once

// The settings with which PEFT says what an adapter adapts, and at which rank.

#include <string>

#include "text/json.hpp"
#include "troupe/lm/config.hpp"

namespace troupe::lm {

inline constexpr Limits lora_ranks{1, 4096};
inline constexpr Limits lora_alphas{0, 1e6};

/// Sets `config.lora.targets` to full names, and `config.lora.sizes`. Names and patterns in `json`
/// are matched with the model's body spelled `stored_body`, unless that is empty.
void parse_targets(const Json& json, const std::string& stored_body, ModelConfig& config);

/// An object with target_modules, and such of the other settings as are needed.
Json format_targets(const ModelConfig& config, const std::string& stored_body);

}  // namespace troupe::lm
