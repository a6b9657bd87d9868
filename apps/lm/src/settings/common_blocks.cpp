#include "troupe/lm/common_blocks.hpp"

namespace troupe::lm {

Architecture gated_decoder(const ModelConfig& config, const Rotary& rotary, Biases biases) {
  const int64_t width = config.width;
  const int64_t queries = config.heads * config.head_width;
  const int64_t keys = config.key_value_heads * config.head_width;
  BlockSpec block;

  AttentionSpec& attention = block.attention;
  attention.norm_before = "input_layernorm";
  attention.inputs = {{"self_attn.q_proj", width, queries, biases.heads},
                      {"self_attn.k_proj", width, keys, biases.heads},
                      {"self_attn.v_proj", width, keys, biases.heads}};
  attention.output = {"self_attn.o_proj", queries, width, biases.output};
  attention.heads = config.heads;
  attention.key_value_heads = config.key_value_heads;
  attention.head_width = config.head_width;
  attention.rotary = rotary;

  MlpSpec& mlp = block.mlp;
  mlp.norm_before = "post_attention_layernorm";
  mlp.inputs = {{"mlp.gate_proj", width, config.inner_width, biases.mlp},
                {"mlp.up_proj", width, config.inner_width, biases.mlp}};
  mlp.output = {"mlp.down_proj", config.inner_width, width, biases.mlp};
  mlp.gated = true;
  return {.blocks = std::vector(config.layers, block)};
}

void use_experts(MlpSpec& mlp, int64_t inner_width, Routing routing) {
  const auto stacked = [&](const char* name, int64_t in, int64_t out,
                           std::vector<std::string> parts) {
    return LinearSpec{.name = name,
                      .in = in,
                      .out = out,
                      .experts = routing.router.out,
                      .parts = std::move(parts)};
  };
  const int64_t width = routing.router.in;
  mlp.inputs = {
      stacked("mlp.experts.gate_up_proj", width, 2 * inner_width, {"gate_proj", "up_proj"})};
  mlp.output = stacked("mlp.experts.down_proj", inner_width, width, {"down_proj"});
  routing.router.quantizable = false;
  mlp.routing = std::move(routing);
}

int64_t width_of_a_head(const ModelConfig& config) {
  if (config.width % config.heads == 0) return config.width / config.heads;
  throw InputError("the width {} does not divide into {} heads", config.width, config.heads);
}

int64_t sliding_window(const Json& settings, int64_t if_absent) {
  if (!settings.contains("sliding_window")) return if_absent;
  return setting<int64_t>(settings, "sliding_window", 0, sizes);
}

void assign_windows(Architecture& model, const Json& settings, int64_t window,
                    const std::function<bool(int64_t block)>& slides) {
  const Json::array_t& types = list_by_block(model, settings, "layer_types");
  for (int64_t i = 0; i < std::ssize(model.blocks); ++i) {
    if (types.empty() ? !slides(i) : types[i] == "full_attention") continue;
    if (!types.empty() && types[i] != "sliding_attention") {
      throw InputError("layer_types has {}, which is not supported", excerpt(types[i]));
    }
    if (window == 0)
      throw InputError(
          "block {} has sliding_attention, but sliding_window is null or use_sliding_window false",
          i);
    model.blocks[i].attention.window = window;
  }
}

void assign_upper_windows(Architecture& model, const Json& settings) {
  const int64_t window =
      setting(settings, "use_sliding_window", false) ? sliding_window(settings, 4096) : 0;
  const auto first = setting<int64_t>(settings, "max_window_layers", 28, {0, sizes.high});
  assign_windows(model, settings, window, [&](int64_t i) { return window > 0 && i >= first; });
}

const Json::array_t& list_by_block(const Architecture& model, const Json& settings,
                                   const char* key) {
  const Json::array_t& list = list_member(settings, key);
  if (list.empty() || list.size() >= model.blocks.size()) return list;
  throw InputError("{} has {} entries for {} layers", key, list.size(), model.blocks.size());
}

}  // namespace troupe::lm
