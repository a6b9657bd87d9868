#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/actors/wire.hpp"

namespace troupe::lm {

/// Qwen2 is Llama with biases on its queries, keys and values.
enum class Family : uint8_t { gpt2, llama, qwen2 };

/// As the model_type of a config.json.
std::string_view to_string(Family family);

/// Rotary position embeddings (RoPE). Scaling divides frequencies by `factor`: all of them under
/// `linear`, and under `llama3` only the frequencies that make few turns in `original_positions`.
struct Rotary {
  enum class Scaling : uint8_t { none, linear, llama3 };

  double base = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1;
  double low_turns = 1;   ///< A frequency with at most this many turns is scaled in full.
  double high_turns = 4;  ///< A frequency with at least this many turns is not scaled.
  int64_t original_positions = 8192;

  TROUPE_FIELDS(base, scaling, factor, low_turns, high_turns, original_positions)
};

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
  /// They are left out of `TROUPE_FIELDS`, and `model_spec` sends them separately, since
  /// checkpoints hold a checksum of those fields.
  std::vector<int64_t> embedding_tokens, head_tokens;

  TROUPE_FIELDS(rank, alpha, dropout, rank_stabilized, targets)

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
  double embedding_dropout = 0;         ///< GPT-2 only.
  double attention_dropout = 0;
  double residual_dropout = 0;  ///< GPT-2 only.
  double norm_eps = 1e-5;
  double init_deviation = 0.02;
  bool tied = true;                 ///< Whether the output head is the token embedding.
  bool scale_by_head_width = true;  ///< GPT-2 only.
  bool scale_by_depth = false;      ///< GPT-2 only.

  Family family = Family::gpt2;
  Lora lora;
  /// For a `Pipe` on the CPU, with LoRA or with all parameters frozen. It is no part of a saved
  /// model. It is left out of `TROUPE_FIELDS`, and `model_spec` puts it in the spec's name.
  Quantization quantization = Quantization::none;

  // These are for the Llama family.

  int64_t key_value_heads = 4;
  int64_t head_width = 32;
  bool attention_bias = false;
  bool mlp_bias = false;
  int64_t padding_id = -1;  ///< Looking this token up gives its embedding no gradient.
  Rotary rotary;

  TROUPE_FIELDS(vocabulary, positions, width, inner_width, layers, heads, activation,
                embedding_dropout, attention_dropout, residual_dropout, norm_eps, init_deviation,
                tied, scale_by_head_width, scale_by_depth, family, lora, key_value_heads,
                head_width, attention_bias, mlp_bias, padding_id, rotary)

  /// Throws an `InputError` for sizes that do not fit together, or an unknown activation or target.
  void check() const;

  /// The projections of a block, which LoRA can adapt.
  std::vector<std::string> projections() const;
  /// The module of the token embedding, such as "model.embed_tokens". The head's is `head_module`.
  std::string embedding_module() const;
};

}  // namespace troupe::lm
