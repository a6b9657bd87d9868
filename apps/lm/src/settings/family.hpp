#pragma once

// A family is what one `model_type` of `transformers` means. Each is one file in families/, which
// defines a function of the file's name.

#include <string>
#include <vector>

#include "layers/architecture.hpp"
#include "text/json.hpp"
#include "troupe/lm/config.hpp"

namespace troupe::lm {

/// The keys in config.json of the fields of `ModelConfig`; null for those that a family lacks.
struct Keys {
  const char* positions = "max_position_embeddings";
  const char* width = "hidden_size";
  const char* inner_width = "intermediate_size";
  const char* layers = "num_hidden_layers";
  const char* heads = "num_attention_heads";
  const char* activation = "hidden_act";
  const char* embedding_dropout = nullptr;
  const char* attention_dropout = "attention_dropout";
  const char* residual_dropout = nullptr;
  const char* norm_eps = "rms_norm_eps";
  const char* key_value_heads = "num_key_value_heads";
  const char* head_width = "head_dim";
  const char* padding_id = "pad_token_id";
};

struct Family {
  std::string class_prefix;  ///< "Llama", for LlamaForCausalLM and LlamaModel.
  std::string head_class = "ForCausalLM";
  /// Those of `transformers`. An `inner_width`, `key_value_heads` or `head_width` of 0 is derived
  /// from the other sizes.
  ModelConfig defaults;
  Keys keys;
  /// The other keys that the family reads. `ModelConfig::settings` keeps them for `describe`.
  std::vector<std::string> settings;
  /// Rewrites config.json in one spelling, the one that all versions of `transformers` read.
  void (*respell)(Json& config) = nullptr;
  /// Throws an `InputError` for bad settings.
  Architecture (*describe)(const ModelConfig& config, const Json& settings) = nullptr;
  std::string stored_head{head_module};  ///< What the weights' files call the head.
};

namespace families {

// The build defines this macro as the names of the files in families/, with commas between them.
using Definition = Family();
Definition TROUPE_FAMILIES;

}  // namespace families

/// Throws an `InputError` that lists the families, if none has that `model_type`.
const Family& find_family(const std::string& name);

Architecture architecture_of(const ModelConfig& config);

inline constexpr Limits sizes{1, 1 << 24};
inline constexpr Limits factors{1e-6, 1e12};

}  // namespace troupe::lm
