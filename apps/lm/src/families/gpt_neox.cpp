// GPT-NeoX and Pythia, whose attention and MLP both read the block's input.

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {

Family gpt_neox() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    const int64_t width = config.width;
    ModelConfig even = config;
    even.key_value_heads = config.heads;
    even.head_width = width_of_a_head(config);
    const double base = setting(settings, "rotary_emb_base", 1e4, factors);
    const double fraction = setting(settings, "rotary_pct", 0.25, {0, 1});
    Architecture model = gated_decoder(even, parse_rotary(even, settings, base, fraction));
    model.conventions.norm = Conventions::Norm::layer;
    model.body = "gpt_neox";
    model.embedding = {.tokens = "embed_in", .dropout = config.residual_dropout};
    model.last_norm = "final_layer_norm";
    const bool biased = setting(settings, "attention_bias", true);
    for (BlockSpec& block : model.blocks) {
      block.attention.inputs = {{"attention.query_key_value", width, 3 * width, biased}};
      block.attention.interleaved = true;
      block.attention.output = {"attention.dense", width, width, biased};
      block.mlp.inputs = {{"mlp.dense_h_to_4h", width, config.inner_width, true}};
      block.mlp.gated = false;
      block.mlp.output = {"mlp.dense_4h_to_h", config.inner_width, width, true};
      block.parallel = setting(settings, "use_parallel_residual", true);
      block.dropout = config.residual_dropout;
    }
    return model;
  };
  // At the top level, this family has other names for the base and the fraction.
  const auto respell = [](Json& config) {
    const std::array names{std::pair("rope_theta", "rotary_emb_base"),
                           std::pair("partial_rotary_factor", "rotary_pct")};
    for (const auto& [usual, own] : names) config.erase(usual);
    respell_rotary(config);
    for (const auto& [usual, own] : names) {
      if (config.contains(usual)) config[own] = config[usual];
      config.erase(usual);
    }
  };
  return {.class_prefix = "GPTNeoX",
          .defaults = {.vocabulary = 50432,
                       .positions = 2048,
                       .width = 6144,
                       .inner_width = 24576,
                       .layers = 44,
                       .heads = 64,
                       .activation = "gelu",
                       .tied = false,
                       .family = "gpt_neox"},
          .keys = {.residual_dropout = "hidden_dropout",
                   .norm_eps = "layer_norm_eps",
                   .key_value_heads = nullptr,
                   .head_width = nullptr,
                   .padding_id = nullptr},
          .settings = with_rotary_keys(
              {"attention_bias", "rotary_emb_base", "rotary_pct", "use_parallel_residual"}),
          .respell = respell,
          .describe = describe,
          .stored_head = "embed_out",
          .unused_weights = {"*.attention.bias", "*.masked_bias"}};
}

}  // namespace troupe::lm::families
