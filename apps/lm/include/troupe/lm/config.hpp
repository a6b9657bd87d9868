#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/actors/wire.hpp"

namespace troupe::lm {

/// Low-rank adaptation: each target's weight W acts as W + scale B A, and only A and B are trained.
struct Lora {
  int64_t rank = 0;  ///< 0 for none.
  double alpha = 0;
  double dropout = 0;            ///< Applied to A's input.
  bool rank_stabilized = false;  ///< Whether the scale divides by the rank's square root.
  /// Suffixes of the projections to adapt, such as "q_proj" or "mlp.c_proj". An empty list means
  /// all.
  std::vector<std::string> targets;
  /// Tokens whose rows are trained in full, in the embedding and in a head that is not tied to it.
  std::vector<int64_t> embedding_tokens, head_tokens;

  TROUPE_FIELDS(rank, alpha, dropout, rank_stabilized, targets, embedding_tokens, head_tokens)

  /// `alpha` over the rank, or over its square root.
  double scale() const;
  /// Whether `targets` names that projection; never with rank 0.
  bool adapts(std::string_view projection) const;
};

// What an adapter's two matrices are called, beside their projection's "weight".
inline constexpr std::string_view lora_a = "lora_A.weight";
inline constexpr std::string_view lora_b = "lora_B.weight";
/// The name of an adapter's rows for some tokens, beside their table's "weight". Despite the
/// "delta" in PEFT's name, these rows replace the table's rows.
inline constexpr std::string_view lora_rows = "token_adapter.trainable_tokens_delta";

inline bool is_lora(std::string_view name) {
  return name.ends_with(lora_a) || name.ends_with(lora_b) || name.ends_with(lora_rows);
}

inline constexpr std::string_view head_module = "lm_head";

/// How the frozen projections and token tables are held: as they are stored, or in blocks. Under
/// `int4` the token tables are in int8.
enum class Quantization : uint8_t { none, int8, int4 };

std::string_view to_string(Quantization quantization);

/// A language model's shape. The defaults are the small built-in GPT, whose tokens are bytes.
struct ModelConfig {
  int64_t vocabulary = 256;
  int64_t positions = 256;
  int64_t width = 128;
  int64_t inner_width = 512;
  int64_t layers = 4;
  int64_t heads = 4;
  std::string activation = "gelu_new";  ///< As `transformers` names it.
  double embedding_dropout = 0;         ///< Where the family has one.
  double attention_dropout = 0;
  double residual_dropout = 0;  ///< Where the family has one.
  double norm_eps = 1e-5;
  double init_deviation = 0.02;
  bool tied = true;  ///< Whether the output head is the token embedding.

  std::string family = "gpt2";  ///< The model_type of a config.json.
  /// The family's other settings, as a JSON object with the keys of config.json, such as
  /// `{"rope_theta": 500000}`.
  std::string settings = "{}";
  Lora lora;
  /// For a `Pipe` on the CPU, with LoRA or with all parameters frozen. It is no part of a saved
  /// model.
  Quantization quantization = Quantization::none;

  int64_t key_value_heads = 4;  ///< Where the family lets heads share their keys and values.
  int64_t head_width = 32;      ///< Likewise; otherwise the heads divide the width.
  int64_t padding_id = -1;      ///< Looking this token up gives its embedding no gradient.

  TROUPE_FIELDS(vocabulary, positions, width, inner_width, layers, heads, activation,
                embedding_dropout, attention_dropout, residual_dropout, norm_eps, init_deviation,
                tied, family, settings, lora, quantization, key_value_heads, head_width, padding_id)

  /// Throws an `InputError` for sizes that do not fit together, a bad setting, or an unknown
  /// family, activation or target.
  void check() const;

  /// The projections of a block, which LoRA can adapt.
  std::vector<std::string> projections() const;
  /// The module of the token embedding, such as "model.embed_tokens". The head's is `head_module`.
  std::string embedding_module() const;
  /// Whether a projection's weight is [in, out], and not [out, in].
  bool has_transposed_weights() const;
  /// The length beyond which a text's positions all rotate differently, as under longrope; or 0.
  int64_t short_context() const;
};

}  // namespace troupe::lm
