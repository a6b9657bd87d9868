#pragma once

// llama.cpp's architectures. A GGUF file names one, and that fixes most of what the model computes,
// so a model is matched to one by its layers. A program's own family can be exported too, then.

#include <cstdint>
#include <string_view>

#include "troupe/lm/architecture.hpp"
#include "troupe/lm/config.hpp"

namespace troupe::lm {

struct GgufTarget {
  std::string_view name;
  std::string_view activation = "silu";  ///< Or "gelu", which llama.cpp computes with tanh.
  bool has_layer_norms = false;
  bool has_learned_positions = false;  ///< In place of rotary ones.
  bool has_joined_inputs = false;      ///< One projection for attention, and one for the MLP.
  bool is_gated = true;
  bool has_head_norms = false;
  bool has_experts = false;
  /// Norms after each sublayer, a scaled embedding, and sliding windows.
  bool is_like_gemma = false;
  bool may_be_parallel = false;
  bool needs_own_head = false;    ///< It cannot take the embedding for the head.
  bool has_biases = false;        ///< Whether every projection may have one.
  bool has_input_biases = false;  ///< Whether the queries, keys and values may.
  /// Whether it turns neighbouring features as pairs, where `transformers` pairs the two halves.
  bool pairs_neighbours = false;
  /// The one that it has besides linear scaling and yarn.
  Rotary::Scaling own_scaling = Rotary::Scaling::none;
  bool has_free_head_width = false;  ///< Otherwise the heads divide the model's width.
  int64_t unrotated_period = 0;      ///< Every so many blocks, one has no rotary positions.
};

/// Prefers the one that is named after the family. Throws an `InputError` if none fits.
const GgufTarget& find_gguf_target(const ModelConfig& config, const Architecture& model);

/// For a model like Gemma: every so many blocks, one has no window. 0 if none has a window.
int64_t window_period(const Architecture& model);

}  // namespace troupe::lm
