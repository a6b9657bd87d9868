#pragma once

// A family is what one `model_type` of `transformers` means.

#include <string>
#include <vector>

#include "troupe/lm/architecture.hpp"
#include "troupe/lm/config.hpp"
#include "troupe/lm/settings.hpp"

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

/// Before version 5, `transformers` wrote rope_theta and rope_scaling. From then on it writes
/// rope_parameters, and reads both. This rewrites `config` in the earlier keys.
void respell_rotary(Json& config);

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
  void (*respell)(Json& config) = respell_rotary;
  /// Throws an `InputError` for bad settings.
  Architecture (*describe)(const ModelConfig& config, const Json& settings) = nullptr;
  std::string stored_head{head_module};  ///< What the weights' files call the head.
  /// Stored tensors that the model does without, as names in which * stands for any text.
  std::vector<std::string> unused_weights;
  /// The model_types whose text_config is of this family, and which compute text as it does.
  std::vector<std::string> multimodal_types;
  /// Whether AutoModelForCausalLM takes only the language model out of those. That decides what a
  /// new adapter calls its tensors.
  bool is_loaded_alone = false;
};

/// Lets models of `family.defaults.family` be read, trained and saved. Call it at the start of
/// `main`, so that nodes know the family too. A name that is taken is an `InputError`.
void register_family(const Family& family);

}  // namespace troupe::lm
