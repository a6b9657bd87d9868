#pragma once

// Finding a config's family, and what that family makes of it.

#include <string>
#include <vector>

#include "text/json.hpp"
#include "troupe/lm/family.hpp"

namespace troupe::lm {

/// Throws an `InputError` that lists the families, if none has that `model_type`.
const Family& find_family(const std::string& name);

/// The first family that lists `model_type` among its `multimodal_types`; or null.
const Family* find_family_inside(const std::string& model_type);

/// With the adapters that `config.lora` asks for.
Architecture architecture_of(const ModelConfig& config);

}  // namespace troupe::lm
