#pragma once

// The files of a model's folder.

#include <array>

namespace troupe::lm {

inline constexpr auto config_file = "config.json";
inline constexpr auto weights_file = "model.safetensors";
inline constexpr auto index_file = "model.safetensors.index.json";
inline constexpr auto adapter_config_file = "adapter_config.json";
inline constexpr auto adapter_weights_file = "adapter_model.safetensors";

/// The tokenizer's and generation's.
inline constexpr std::array companion_files{"tokenizer.json",
                                            "tokenizer_config.json",
                                            "tokenizer.model",
                                            "vocab.json",
                                            "merges.txt",
                                            "added_tokens.json",
                                            "chat_template.jinja",
                                            "special_tokens_map.json",
                                            "generation_config.json"};

}  // namespace troupe::lm
