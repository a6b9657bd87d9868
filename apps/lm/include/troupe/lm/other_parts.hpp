#pragma once

#include <string>

#include "troupe/tensor/weights.hpp"

namespace troupe::lm {

/// What the weights of a multimodal model hold beside the language model, such as a vision tower.
/// Troupe computes nothing with them, and saves them again.
struct OtherParts {
  /// What the files call the language model, such as "model.language_model"; empty if it is alone.
  std::string body;
  Weights weights;
};

}  // namespace troupe::lm
