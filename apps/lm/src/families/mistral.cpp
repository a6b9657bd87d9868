// Mistral, whose blocks all have the same sliding window, or none.

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {

Family mistral() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    Architecture model = gated_decoder(config, parse_rotary(config, settings));
    for (BlockSpec& block : model.blocks) block.attention.window = sliding_window(settings, 4096);
    return model;
  };
  // `transformers` takes a Mistral with layer_types for another family, Ministral.
  const auto respell = [](Json& config) {
    refuse_unless(config, "layer_types", nullptr);
    respell_rotary(config);
  };
  return {.class_prefix = "Mistral",
          .defaults = {.vocabulary = 32000,
                       .positions = 131072,
                       .width = 4096,
                       .inner_width = 14336,
                       .layers = 32,
                       .heads = 32,
                       .activation = "silu",
                       .norm_eps = 1e-6,
                       .tied = false,
                       .family = "mistral",
                       .key_value_heads = 8,
                       .head_width = 0},
          .settings = with_rotary_keys({"sliding_window"}),
          .respell = respell,
          .describe = describe,
          .multimodal_types = {"mistral3"}};
}

}  // namespace troupe::lm::families
