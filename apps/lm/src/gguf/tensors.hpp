#pragma once

#include "gguf/targets.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe::lm {

/// The `weights` of a whole model, under llama.cpp's names and in its layouts. Matrices are of
/// `dtype`, or of f16 if their rows do not divide into blocks. The rest is f32.
Weights gguf_tensors(const GgufTarget& target, const ModelConfig& config, const Architecture& model,
                     const Weights& weights, DType dtype);

}  // namespace troupe::lm
