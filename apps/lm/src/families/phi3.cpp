// Phi-3 and Phi-4, which join the inputs of each layer into one projection.

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {

Family phi3() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    const double fraction = setting(settings, "partial_rotary_factor", 1.0, {0, 1});
    Architecture model = gated_decoder(config, parse_rotary(config, settings, 1e4, fraction));
    const int64_t heads = config.heads + 2 * config.key_value_heads;
    for (BlockSpec& block : model.blocks) {
      block.attention.inputs = {{"self_attn.qkv_proj", config.width, heads * config.head_width}};
      block.attention.window = sliding_window(settings, 0);
      block.mlp.inputs = {{"mlp.gate_up_proj", config.width, 2 * config.inner_width}};
      block.dropout = config.residual_dropout;
    }
    return model;
  };
  const auto respell = [](Json& config) {
    // The published models name code of their own, which `transformers` no longer needs.
    config.erase("auto_map");
    config.emplace("original_max_position_embeddings", 4096);
    respell_rotary(config);
    Json& rope = config["rope_scaling"];
    for (const char* key : {"rope_type", "type"}) {
      if (member(rope, key) == "su" || member(rope, key) == "yarn") rope[key] = "longrope";
    }
  };
  return {.class_prefix = "Phi3",
          .defaults = {.vocabulary = 32064,
                       .positions = 4096,
                       .width = 3072,
                       .inner_width = 8192,
                       .layers = 32,
                       .heads = 32,
                       .activation = "silu",
                       .tied = false,
                       .family = "phi3",
                       .key_value_heads = 0,
                       .head_width = 0,
                       .padding_id = 32000},
          .keys = {.residual_dropout = "resid_pdrop"},
          .settings = with_rotary_keys({"partial_rotary_factor", "sliding_window"}),
          .respell = respell,
          .describe = describe};
}

}  // namespace troupe::lm::families
