// Qwen2 and Qwen2.5, which have biases on the queries, keys and values.

#include "settings/built_in_families.hpp"

namespace troupe::lm::families {

Family qwen2() {
  const auto describe = [](const ModelConfig& config, const Json& settings) {
    Architecture model = gated_decoder(config, parse_rotary(config, settings), {.heads = true});
    assign_upper_windows(model, settings);
    return model;
  };
  return {.class_prefix = "Qwen2",
          .defaults = {.vocabulary = 151936,
                       .positions = 32768,
                       .width = 4096,
                       .inner_width = 22016,
                       .layers = 32,
                       .heads = 32,
                       .activation = "silu",
                       .norm_eps = 1e-6,
                       .tied = false,
                       .family = "qwen2",
                       .key_value_heads = 32,
                       .head_width = 0},
          .settings = with_rotary_keys(
              {"use_sliding_window", "sliding_window", "max_window_layers", "layer_types"}),
          .describe = describe};
}

}  // namespace troupe::lm::families
