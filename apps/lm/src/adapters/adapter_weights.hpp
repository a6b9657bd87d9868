#pragma once

// An adapter's tensors, between PEFT's forms and the model's own. All names have the model's own
// prefixes.

#include "troupe/lm/config.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe::lm {

/// Whether each expert has an adapter of its own, as PEFT wrote them before `transformers` 5.
bool has_adapters_by_expert(const Weights& stored, const ModelConfig& config);

Weights from_peft_form(Weights stored, const ModelConfig& config);

/// Of all the model's `weights`, it takes those that the adapter holds.
Weights to_peft_form(const Weights& weights, const ModelConfig& config);

/// The model's weights with the adapter added in, and without the adapter's own. Each is merged, in
/// f32, when it is read. The head is there unless `merged_tables_are_tied`.
Weights merge_adapter(const Weights& weights, const ModelConfig& config);
bool merged_tables_are_tied(const ModelConfig& config);

}  // namespace troupe::lm
