#pragma once

#include <cstdint>
#include <string>

#include "troupe/pipeline/model.hpp"

namespace troupe::lm {

/// A GPT-2's shape. The defaults are the small built-in model, whose tokens are bytes.
struct Gpt2Config {
  int64_t vocabulary = 256;
  int64_t positions = 256;
  int64_t width = 128;
  int64_t inner_width = 512;
  int64_t layers = 4;
  int64_t heads = 4;
  std::string activation = "gelu_new";  ///< As `transformers` names it.
  double embedding_dropout = 0;
  double attention_dropout = 0;
  double residual_dropout = 0;
  double norm_eps = 1e-5;
  double init_deviation = 0.02;
  bool tied = true;  ///< Whether the output head is the token embedding.
  bool scale_by_head_width = true;
  bool scale_by_depth = false;

  TROUPE_FIELDS(vocabulary, positions, width, inner_width, layers, heads, activation,
                embedding_dropout, attention_dropout, residual_dropout, norm_eps, init_deviation,
                tied, scale_by_head_width, scale_by_depth)

  /// Throws an `InputError` for sizes that do not fit together or an unknown activation.
  void check() const;
};

/// Token ids [batch, time] to logits [batch, time, vocabulary], with the parameter names and shapes
/// of `transformers`. The layers are the embedding, each block's attention and MLP, and the head.
Model make_gpt2(const Gpt2Config& config);

/// Registers that as "gpt2".
void register_models();

}  // namespace troupe::lm
