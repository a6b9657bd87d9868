#pragma once

#include "text/json.hpp"
#include "troupe/lm/model_folder.hpp"

namespace troupe::lm {

/// Throws unless `weights` are all that the model has, and no more.
void check_weights(const Weights& weights, const ModelConfig& config);

/// Gives a whole model the adapter with those `settings` and `stored` tensors.
void apply_adapter(ModelFolder& model, const Json& settings, const Weights& stored);

}  // namespace troupe::lm
