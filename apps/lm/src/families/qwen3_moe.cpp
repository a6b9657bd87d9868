// Qwen3's mixtures of experts.

#include <set>

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {

Family qwen3_moe() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    const bool biased = setting(settings, "attention_bias", false);
    Architecture model = gated_decoder(config, parse_rotary(config, settings), {biased, biased});
    const int64_t window =
        setting(settings, "use_sliding_window", false) ? sliding_window(settings, 4096) : 0;
    const auto experts = setting<int64_t>(settings, "num_experts", 128, {0, 1 << 16});
    const auto interval = setting<int64_t>(settings, "decoder_sparse_step", 1, sizes);
    std::set<int64_t> dense;
    for (const Json& block : list_member(settings, "mlp_only_layers")) {
      dense.insert(checked<int64_t>("mlp_only_layers", block, {0, sizes.high}));
    }
    for (int64_t i = 0; i < config.layers; ++i) {
      BlockSpec& block = model.blocks[i];
      block.attention.query_norm = "self_attn.q_norm";
      block.attention.key_norm = "self_attn.k_norm";
      block.attention.window = window;
      if (experts == 0 || dense.contains(i) || (i + 1) % interval != 0) continue;
      use_experts(block.mlp, setting<int64_t>(settings, "moe_intermediate_size", 768, sizes),
                  {.router = {"mlp.gate", config.width, experts},
                   .chosen = setting<int64_t>(settings, "num_experts_per_tok", 8, sizes),
                   .normalized = setting(settings, "norm_topk_prob", false)});
    }
    if (setting(settings, "output_router_logits", false)) {
      model.router_loss = setting(settings, "router_aux_loss_coef", 0.001, {0, 1e6});
    }
    return model;
  };
  // `transformers` reads the number of experts under two names.
  const auto respell = [](Json& config) {
    if (config.contains("num_local_experts")) config["num_experts"] = config["num_local_experts"];
    config.erase("num_local_experts");
    respell_rotary(config);
  };
  return {.class_prefix = "Qwen3Moe",
          .defaults = {.vocabulary = 151936,
                       .positions = 32768,
                       .width = 2048,
                       .inner_width = 6144,
                       .layers = 24,
                       .heads = 32,
                       .activation = "silu",
                       .norm_eps = 1e-6,
                       .tied = false,
                       .family = "qwen3_moe",
                       .key_value_heads = 4,
                       .head_width = 0},
          .settings = with_rotary_keys(
              {"attention_bias", "use_sliding_window", "sliding_window", "num_experts",
               "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob", "mlp_only_layers",
               "decoder_sparse_step", "output_router_logits", "router_aux_loss_coef"}),
          .respell = respell,
          .describe = describe};
}

}  // namespace troupe::lm::families
