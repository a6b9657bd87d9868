#pragma once

#include <cstdint>
#include <string>

#include "troupe/lm/gpt2.hpp"

namespace troupe::lm {

inline constexpr int64_t max_config_bytes = 1 << 20;
inline constexpr int max_config_depth = 32;

/// What is left out takes the defaults of `transformers`. Throws an `InputError`.
Gpt2Config parse_config(const std::string& text);

/// `original`, a JSON object, with `config`'s settings written over it.
std::string format_config(const Gpt2Config& config, const std::string& original);

}  // namespace troupe::lm
