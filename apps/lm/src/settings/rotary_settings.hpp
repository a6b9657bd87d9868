#pragma once

// Rotary positions in config.json. Before version 5, `transformers` wrote rope_theta and
// rope_scaling. From version 5 on it writes rope_parameters, and reads both.

#include "settings/family.hpp"

namespace troupe::lm {

/// The keys that `parse_rotary` reads, after `others`.
std::vector<std::string> with_rotary_keys(std::vector<std::string> others);

/// Rewrites rope_parameters in the earlier keys.
void respell_rotary(Json& config);

/// The first `fraction` of each head turns.
Rotary parse_rotary(const ModelConfig& config, const Json& settings, double default_base = 1e4,
                    double fraction = 1);

}  // namespace troupe::lm
