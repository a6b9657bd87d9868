// GPT-2, which has learned positions, and stores its projections as [in, out].

#include <cmath>

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {

Family gpt2() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    const int64_t width = config.width;
    // What adds to the residual stream starts smaller, so that its variance does not grow with
    // depth.
    const double shallow = 1 / std::sqrt(2 * config.layers);
    BlockSpec block{.dropout = config.residual_dropout};
    AttentionSpec& attention = block.attention;
    attention.norm_before = "ln_1";
    attention.inputs = {{"attn.c_attn", width, 3 * width, true}};
    attention.output = {"attn.c_proj", width, width, true, shallow};
    attention.heads = attention.key_value_heads = config.heads;
    attention.head_width = width_of_a_head(config);
    block.mlp.norm_before = "ln_2";
    block.mlp.inputs = {{"mlp.c_fc", width, config.inner_width, true}};
    block.mlp.output = {"mlp.c_proj", config.inner_width, width, true, shallow};

    Architecture model{.conventions = {Conventions::Norm::layer, true},
                       .body = "transformer",
                       .embedding = {"wte", "wpe", 1, config.embedding_dropout},
                       .block_list = "h",
                       .last_norm = "ln_f"};
    const double scale =
        setting(settings, "scale_attn_weights", true) ? 1 / std::sqrt(attention.head_width) : 1;
    const bool by_depth = setting(settings, "scale_attn_by_inverse_layer_idx", false);
    for (int64_t i = 0; i < config.layers; ++i) {
      attention.scale = by_depth ? scale / static_cast<double>(i + 1) : scale;
      model.blocks.push_back(block);
    }
    return model;
  };
  // `transformers` accepts the usual names too, and prefers them.
  const auto respell = [](Json& config) {
    for (const auto& [usual, own] : {std::pair("hidden_size", "n_embd"),
                                     {"max_position_embeddings", "n_positions"},
                                     {"num_attention_heads", "n_head"},
                                     {"num_hidden_layers", "n_layer"}}) {
      if (config.contains(usual)) config[own] = config[usual];
    }
  };
  return {.class_prefix = "GPT2",
          .head_class = "LMHeadModel",
          .defaults = {.vocabulary = 50257,
                       .positions = 1024,
                       .width = 768,
                       .inner_width = 0,
                       .layers = 12,
                       .heads = 12,
                       .embedding_dropout = 0.1,
                       .attention_dropout = 0.1,
                       .residual_dropout = 0.1,
                       .family = "gpt2"},
          .keys = {.positions = "n_positions",
                   .width = "n_embd",
                   .inner_width = "n_inner",
                   .layers = "n_layer",
                   .heads = "n_head",
                   .activation = "activation_function",
                   .embedding_dropout = "embd_pdrop",
                   .attention_dropout = "attn_pdrop",
                   .residual_dropout = "resid_pdrop",
                   .norm_eps = "layer_norm_epsilon",
                   .key_value_heads = nullptr,
                   .head_width = nullptr,
                   .padding_id = nullptr},
          .settings = {"scale_attn_weights", "scale_attn_by_inverse_layer_idx"},
          .respell = respell,
          .describe = describe,
          .unused_weights = {"*.attn.bias", "*.masked_bias"}};
}

}  // namespace troupe::lm::families
