#pragma once

// PEFT's adapter_config.json.

#include <string>

#include "text/json.hpp"
#include "troupe/lm/config.hpp"

namespace troupe::lm {

/// The first pattern that matches counts, so this makes rank_pattern and alpha_pattern lists of
/// [pattern, value]. The functions below take the settings in that form.
Json parse_adapter_settings(std::string_view text);

/// The adapter's base: a folder, or a name on the Hub with any "@revision". It also refuses the
/// settings that Troupe does not support, so that no base is fetched in vain.
std::string parse_adapter_base(const Json& json);

/// `base` with the adapter, whose own tensors call the model's body `stored_body`. Where the
/// adapter trains a copy of a tied table, the result's tables are not tied.
ModelConfig parse_adapter(const Json& json, ModelConfig base, const std::string& stored_body = "");

/// The end of a module's name, as a model that reads only text spells it.
std::string in_text_model(std::string module, const ModelConfig& config);

/// `original` is what the adapter was read from, if it was. Its targets then stay as they are.
std::string format_adapter(const ModelConfig& config, const std::string& base,
                           const std::string& stored_body = "", const Json& original = {});

}  // namespace troupe::lm
