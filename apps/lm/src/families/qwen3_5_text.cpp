// Qwen3.5. Three blocks in four have Gated DeltaNet in place of attention.

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {
namespace {

void use_delta_net(AttentionSpec& layer, int64_t width, const Json& settings) {
  constexpr Limits heads{1, 1 << 12};
  const DeltaNet net{.key_heads = setting<int64_t>(settings, "linear_num_key_heads", 16, heads),
                     .value_heads = setting<int64_t>(settings, "linear_num_value_heads", 32, heads),
                     .key_width = setting<int64_t>(settings, "linear_key_head_dim", 128, heads),
                     .value_width = setting<int64_t>(settings, "linear_value_head_dim", 128, heads),
                     .taps = setting<int64_t>(settings, "linear_conv_kernel_dim", 4, {1, 256}),
                     .convolution = "linear_attn.conv1d",
                     .log_rate = "linear_attn.A_log",
                     .step_bias = "linear_attn.dt_bias",
                     .norm = "linear_attn.norm"};
  const int64_t values = net.value_heads * net.value_width;
  layer.inputs = {
      {"linear_attn.in_proj_qkv", width, 2 * net.key_heads * net.key_width + values},
      {"linear_attn.in_proj_z", width, values},
      {.name = "linear_attn.in_proj_b", .in = width, .out = net.value_heads, .quantizable = false},
      {.name = "linear_attn.in_proj_a", .in = width, .out = net.value_heads, .quantizable = false}};
  layer.output = {"linear_attn.out_proj", values, width};
  layer.rotary.reset();
  layer.delta_net = net;
}

}  // namespace

Family qwen3_5_text() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    const bool biased = setting(settings, "attention_bias", false);
    // Images have three positions for each token (M-RoPE), but in text all three are the same.
    const double fraction = setting(settings, "partial_rotary_factor", 0.25, {0, 1});
    Architecture model =
        gated_decoder(config, parse_rotary(config, settings, 1e4, fraction), {biased, biased});
    model.conventions.norm = Conventions::Norm::offset_rms;
    const Json::array_t& types = list_by_block(model, settings, "layer_types");
    const auto interval = setting<int64_t>(settings, "full_attention_interval", 4, sizes);
    for (int64_t i = 0; i < config.layers; ++i) {
      AttentionSpec& attention = model.blocks[i].attention;
      if (types.empty() ? (i + 1) % interval != 0 : types[i] == "linear_attention") {
        use_delta_net(attention, config.width, settings);
        continue;
      }
      if (!types.empty() && types[i] != "full_attention") {
        throw InputError("layer_types has {}, which is not supported", excerpt(types[i]));
      }
      attention.query_norm = "self_attn.q_norm";
      attention.key_norm = "self_attn.k_norm";
      attention.gated = true;
      attention.inputs[0].out *= 2;
    }
    return model;
  };
  return {.class_prefix = "Qwen3_5",
          .defaults = {.vocabulary = 248320,
                       .positions = 32768,
                       .width = 4096,
                       .inner_width = 12288,
                       .layers = 32,
                       .heads = 16,
                       .activation = "silu",
                       .norm_eps = 1e-6,
                       .tied = false,
                       .family = "qwen3_5_text",
                       .key_value_heads = 4,
                       .head_width = 256},
          .settings = with_rotary_keys({"attention_bias", "partial_rotary_factor", "layer_types",
                                        "full_attention_interval", "linear_num_key_heads",
                                        "linear_num_value_heads", "linear_key_head_dim",
                                        "linear_value_head_dim", "linear_conv_kernel_dim"}),
          .describe = describe,
          .unused_weights = {"mtp.*"},  // A head that drafts further tokens.
          .multimodal_types = {"qwen3_5"},
          .is_loaded_alone = true};
}

}  // namespace troupe::lm::families
