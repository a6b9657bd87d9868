#pragma once

#include <string>

#include "troupe/lm/model_folder.hpp"

namespace troupe::lm {

/// Throws unless `weights` are all that the model has, and no more.
void check_weights(const Weights& weights, const ModelConfig& config);

/// Gives a whole model the adapter with that text of adapter_config.json, and those tensors.
void apply_adapter(ModelFolder& model, const std::string& settings, const Weights& stored);

}  // namespace troupe::lm
