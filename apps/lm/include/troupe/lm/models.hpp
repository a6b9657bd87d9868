#pragma once

// Each model maps token ids [batch, time] to logits [batch, time, vocabulary], and has the
// parameter names and shapes of `transformers`. Its layers are the embedding, each block's
// attention and MLP, and the head.
//
// To generate, give `Pipe::predict` the pair {ids [1, time], position}. Each attention layer then
// keeps those tokens' keys and values after the first `position` that it holds already, and only
// the last token's logits come back.

#include "troupe/lm/config.hpp"
#include "troupe/pipeline/model.hpp"
#include "troupe/pipeline/simulate.hpp"

namespace troupe::lm {

/// These throw what `ModelConfig::check` does.
Model make_gpt2(const ModelConfig& config);
Model make_llama(const ModelConfig& config);

/// Whichever suits the config's family.
Model make_model(const ModelConfig& config);
/// The same for a `Pipe`, which needs `register_models`.
ModelSpec model_spec(const ModelConfig& config);

/// `estimated_costs` for microbatches of so many sequences, whose length weighs on attention.
std::vector<Cost> training_costs(const ModelConfig& config, int64_t sequences, int64_t length);

/// Registers them as "gpt2" and "llama". Call it once, at the start of `main`.
void register_models();

}  // namespace troupe::lm
