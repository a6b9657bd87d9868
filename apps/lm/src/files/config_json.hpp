#pragma once

#include <string>

#include "text/json.hpp"
#include "troupe/lm/config.hpp"

namespace troupe::lm {

/// From a config.json, or from the text_config of a multimodal model's. What is left out takes the
/// defaults of `transformers`.
ModelConfig parse_config(Json json);

/// `original` with `config`'s settings written over it. Of a multimodal model's, only the language
/// model's part is left, unless `keeps_other_parts`.
std::string format_config(const ModelConfig& config, const Json& original,
                          std::string_view dtype = "float32", bool keeps_other_parts = false);

}  // namespace troupe::lm
