// Qwen3, which normalizes each head of the queries and the keys.

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {

Family qwen3() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    const bool biased = setting(settings, "attention_bias", false);
    Architecture model = gated_decoder(config, parse_rotary(config, settings), {biased, biased});
    for (BlockSpec& block : model.blocks) {
      block.attention.query_norm = "self_attn.q_norm";
      block.attention.key_norm = "self_attn.k_norm";
    }
    assign_upper_windows(model, settings);
    return model;
  };
  return {.class_prefix = "Qwen3",
          .defaults = {.vocabulary = 151936,
                       .positions = 32768,
                       .width = 4096,
                       .inner_width = 22016,
                       .layers = 32,
                       .heads = 32,
                       .activation = "silu",
                       .norm_eps = 1e-6,
                       .tied = false,
                       .family = "qwen3",
                       .key_value_heads = 32,
                       .head_width = 128},
          .settings = with_rotary_keys({"attention_bias", "use_sliding_window", "sliding_window",
                                        "max_window_layers", "layer_types"}),
          .describe = describe};
}

}  // namespace troupe::lm::families
