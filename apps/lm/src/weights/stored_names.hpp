#pragma once

// A model's tensors have the names of a `transformers` model that reads only text. Files may
// spell them otherwise.

#include <string>
#include <string_view>

#include "troupe/lm/config.hpp"
#include "troupe/lm/other_parts.hpp"

namespace troupe::lm {

/// What a multimodal model of `transformers` calls its language model.
inline constexpr auto multimodal_body = "model.language_model";

/// The name in a file that calls the model's `body` `stored_body`, unless that is empty.
std::string stored_name(std::string name, const std::string& body, const std::string& stored_body);

/// The language model's tensors under their own names; `others` gets the rest. Files from a model
/// without a head lack a prefix, those from PEFT or `torch.compile` have one more, and old ones
/// carry constants that Troupe computes itself.
Weights in_own_names(const Weights& stored, const ModelConfig& config, OtherParts& others);

/// The reverse, with `others` put back.
Weights in_stored_names(const Weights& own, const ModelConfig& config, const OtherParts& others);

/// A tied parameter may be stored under the embedding's name, the head's, or the same under both.
/// This leaves it under the embedding's.
void drop_tied_head(Weights& weights, const ModelConfig& config);

/// Whether the shapes and the values are the same, whatever the types.
bool has_same_values(const LazyTensor& a, const LazyTensor& b);

}  // namespace troupe::lm
