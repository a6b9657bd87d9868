// Llama 2 and 3, and SmolLM2.

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {

Family llama() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    const bool biased = setting(settings, "attention_bias", false);
    return gated_decoder(config, parse_rotary(config, settings),
                         {biased, biased, setting(settings, "mlp_bias", false)});
  };
  return {.class_prefix = "Llama",
          .defaults = {.vocabulary = 32000,
                       .positions = 2048,
                       .width = 4096,
                       .inner_width = 11008,
                       .layers = 32,
                       .heads = 32,
                       .activation = "silu",
                       .norm_eps = 1e-6,
                       .tied = false,
                       .family = "llama",
                       .key_value_heads = 0,
                       .head_width = 0},
          .settings = with_rotary_keys({"attention_bias", "mlp_bias"}),
          .describe = describe,
          .multimodal_types = {"llava"}};
}

}  // namespace troupe::lm::families
