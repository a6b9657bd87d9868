#pragma once

// What most families start from.

#include <functional>

#include "troupe/lm/family.hpp"

namespace troupe::lm {

/// The keys that `parse_rotary` reads, after `others`.
std::vector<std::string> with_rotary_keys(std::vector<std::string> others);

/// The first `fraction` of each head turns.
Rotary parse_rotary(const ModelConfig& config, const Json& settings, double default_base = 1e4,
                    double fraction = 1);

struct Biases {
  bool heads = false;   ///< On the queries, keys and values.
  bool output = false;  ///< On the attention's output.
  bool mlp = false;
};

/// `config.layers` blocks of RMSNorm, grouped-query attention and a gated MLP.
Architecture gated_decoder(const ModelConfig& config, const Rotary& rotary, Biases biases = {});

/// Makes a gated MLP a mixture of `routing.router.out` experts, each `inner_width` wide inside.
void use_experts(MlpSpec& mlp, int64_t inner_width, Routing routing);

/// For a family whose heads divide the width.
int64_t width_of_a_head(const ModelConfig& config);

/// The setting sliding_window; 0 where that is null.
int64_t sliding_window(const Json& settings, int64_t if_absent);

/// Gives `window` to the blocks for which layer_types says "sliding_attention", or without that
/// list to those that `slides` chooses.
void assign_windows(Architecture& model, const Json& settings, int64_t window,
                    const std::function<bool(int64_t block)>& slides);

/// Reads use_sliding_window, sliding_window, max_window_layers and layer_types.
void assign_upper_windows(Architecture& model, const Json& settings);

/// The list `key`, which is empty or has an entry for each of the model's blocks.
const Json::array_t& list_by_block(const Architecture& model, const Json& settings,
                                   const char* key);

}  // namespace troupe::lm
