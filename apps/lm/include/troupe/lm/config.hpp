#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/actors/wire.hpp"

namespace troupe::lm {

// What an adapter's two matrices are called, beside their projection's "weight".
inline constexpr std::string_view lora_a = "lora_A.weight";
inline constexpr std::string_view lora_b = "lora_B.weight";
// Likewise for the embedding, whose weight is the transpose of a projection's.
inline constexpr std::string_view lora_embedding_a = "lora_embedding_A";
inline constexpr std::string_view lora_embedding_b = "lora_embedding_B";
/// The name of an adapter's rows for some tokens, beside their table's "weight". Despite the
/// "delta" in PEFT's name, these rows replace the table's rows.
inline constexpr std::string_view lora_rows = "token_adapter.trainable_tokens_delta";

/// Whether a model without an adapter has no such tensor.
inline bool is_lora(std::string_view name) {
  return name.ends_with(lora_a) || name.ends_with(lora_b) || name.ends_with(lora_embedding_a) ||
         name.ends_with(lora_embedding_b) || name.ends_with(lora_rows);
}

/// Low-rank adaptation: each target's weight W acts as W + scale B A, and only A and B are trained.
struct Lora {
  struct Size {
    int64_t rank = 0;
    double alpha = 0;

    TROUPE_FIELDS(rank, alpha)
  };

  int64_t rank = 0;  ///< 0 for none.
  double alpha = 0;
  double dropout = 0;            ///< Applied to A's input, except in the embedding and in experts.
  bool rank_stabilized = false;  ///< Whether the scale divides by the rank's square root.
  /// The ends of the names of the modules to adapt, such as "q_proj", "layers.0.mlp.up_proj" or
  /// "lm_head". An empty list means all the blocks' projections, but no router.
  std::vector<std::string> targets;
  /// Tokens whose rows are trained in full, in the embedding and in a head that is not tied to it.
  std::vector<int64_t> embedding_tokens, head_tokens;
  /// The targets that have a rank or an alpha of their own, by their full names.
  std::map<std::string, Size> sizes;
  /// The ends of the names of modules that are trained in full: PEFT's modules_to_save.
  std::vector<std::string> saved_modules;
  /// Frozen weights that the adapter holds in place of its base's, such as a table that has grown.
  std::vector<std::string> replaced_weights;

  TROUPE_FIELDS(rank, alpha, dropout, rank_stabilized, targets, embedding_tokens, head_tokens,
                sizes, saved_modules, replaced_weights)

  /// The alpha over the rank, or over its square root.
  double scale(Size size) const;

  // These take a parameter's full name.

  /// Whether it lies in one of `saved_modules`.
  bool saves(std::string_view parameter) const;
  bool trains(std::string_view parameter) const { return is_lora(parameter) || saves(parameter); }
  /// Whether it belongs in the adapter's file.
  bool holds(std::string_view parameter) const;
};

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

  /// The projections of a block, which LoRA adapts by default.
  std::vector<std::string> projections() const;
  /// The module of the token embedding, such as "model.embed_tokens". The head's is `head_module`.
  std::string embedding_module() const;
  /// Whether LoRA adapts the embedding or the head, whichever `module` is, or trains it in full.
  bool adapts_table(std::string_view module) const;
  /// The length beyond which a text's positions all rotate differently, as under longrope; or 0.
  int64_t short_context() const;

  /// Sets the weight of the routers' load-balancing loss. An `InputError` unless there are experts.
  void set_router_loss(double weight);
};

}  // namespace troupe::lm
