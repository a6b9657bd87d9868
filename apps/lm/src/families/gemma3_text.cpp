// Gemma 3. Five blocks in six have a sliding window, and rotary positions of their own.

#include <cmath>

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {

Family gemma3_text() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    const bool biased = setting(settings, "attention_bias", false);
    Architecture model =
        gated_decoder(config, parse_rotary(config, settings, 1e6), {biased, biased});
    model.conventions.norm = Conventions::Norm::offset_rms;
    model.embedding.scale = std::sqrt(config.width);
    const auto pattern = setting<int64_t>(settings, "sliding_window_pattern", 6, sizes);
    assign_windows(model, settings, sliding_window(settings, 4096),
                   [&](int64_t i) { return (i + 1) % pattern != 0; });
    const Rotary local{config.head_width, setting(settings, "rope_local_base_freq", 1e4, factors)};
    for (BlockSpec& block : model.blocks) {
      AttentionSpec& attention = block.attention;
      attention.query_norm = "self_attn.q_norm";
      attention.key_norm = "self_attn.k_norm";
      attention.norm_after = "post_attention_layernorm";
      attention.scale = 1 / std::sqrt(setting(settings, "query_pre_attn_scalar", 256.0, factors));
      if (attention.window > 0) attention.rotary = local;
      block.mlp.norm_before = "pre_feedforward_layernorm";
      block.mlp.norm_after = "post_feedforward_layernorm";
    }
    return model;
  };
  const auto respell = [](Json& config) {
    refuse_unless(config, "attn_logit_softcapping", nullptr);
    refuse_unless(config, "final_logit_softcapping", nullptr);
    refuse_unless(config, "use_bidirectional_attention", false);
    const Json by_type = member(config, "rope_parameters");
    if (!by_type.is_null() && !by_type.is_object())
      throw InputError("rope_parameters is not an object");
    const Json& local = member(by_type, "sliding_attention");
    for (const char* key : {"rope_type", "type"}) refuse_unless(local, key, "default");
    if (local.contains("rope_theta")) config["rope_local_base_freq"] = local["rope_theta"];
    const Json& global = member(by_type, "full_attention");
    if (global.contains("rope_theta")) config["rope_theta"] = global["rope_theta"];
    config["rope_parameters"] = global;
    config.erase("original_max_position_embeddings");  // It counts only inside the scaling.
    respell_rotary(config);
  };
  return {.class_prefix = "Gemma3",
          .defaults = {.vocabulary = 262208,
                       .positions = 131072,
                       .width = 2304,
                       .inner_width = 9216,
                       .layers = 26,
                       .heads = 8,
                       .activation = "gelu_pytorch_tanh",
                       .norm_eps = 1e-6,
                       .family = "gemma3_text",
                       .key_value_heads = 4,
                       .head_width = 256,
                       .padding_id = 0},
          .keys = {.activation = "hidden_activation"},
          .settings =
              with_rotary_keys({"attention_bias", "query_pre_attn_scalar", "rope_local_base_freq",
                                "sliding_window", "sliding_window_pattern", "layer_types"}),
          .respell = respell,
          .describe = describe,
          .multimodal_types = {"gemma3"}};
}

}  // namespace troupe::lm::families
