// SmolLM3, in which every fourth block has no rotary positions.

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {

Family smollm3() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    const bool biased = setting(settings, "attention_bias", false);
    Architecture model = gated_decoder(config, parse_rotary(config, settings, 2e6),
                                       {biased, biased, setting(settings, "mlp_bias", false)});
    // In spite of its name, this list has 1 for the blocks that do rotate.
    const Json::array_t& rotating = list_by_block(model, settings, "no_rope_layers");
    const auto interval = setting<int64_t>(settings, "no_rope_layer_interval", 4, sizes);
    for (int64_t i = 0; i < config.layers; ++i) {
      const int64_t rotates = rotating.empty()
                                  ? (i + 1) % interval
                                  : checked<int64_t>("no_rope_layers", rotating[i], {0, 1});
      if (rotates == 0) model.blocks[i].attention.rotary.reset();
    }
    const int64_t window =
        setting(settings, "use_sliding_window", false) ? sliding_window(settings, 0) : 0;
    assign_windows(model, settings, window,
                   [&](int64_t i) { return window > 0 && !model.blocks[i].attention.rotary; });
    return model;
  };
  return {.class_prefix = "SmolLM3",
          .defaults = {.vocabulary = 128256,
                       .positions = 32768,
                       .width = 2048,
                       .inner_width = 11008,
                       .layers = 36,
                       .heads = 16,
                       .activation = "silu",
                       .norm_eps = 1e-6,
                       .family = "smollm3",
                       .key_value_heads = 4,
                       .head_width = 0,
                       .padding_id = 128004},
          .settings = with_rotary_keys({"attention_bias", "mlp_bias", "no_rope_layers",
                                        "no_rope_layer_interval", "use_sliding_window",
                                        "sliding_window", "layer_types"}),
          .describe = describe};
}

}  // namespace troupe::lm::families
