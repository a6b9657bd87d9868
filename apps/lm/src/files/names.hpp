#pragma once

// The files of a model's folder.

#include <array>
#include <filesystem>
#include <string>

namespace troupe::lm {

inline constexpr auto config_file = "config.json";
inline constexpr auto weights_file = "model.safetensors";
inline constexpr auto index_file = "model.safetensors.index.json";
inline constexpr auto adapter_config_file = "adapter_config.json";
inline constexpr auto adapter_weights_file = "adapter_model.safetensors";
inline constexpr auto chat_template_file = "chat_template.jinja";
inline constexpr auto tool_template_file = "additional_chat_templates/tool_use.jinja";

/// The *companions* of a model: the files of its tokenizer, its generation and any processor of
/// images.
inline constexpr std::array companion_files{"tokenizer.json",
                                            "tokenizer_config.json",
                                            "tokenizer.model",
                                            "vocab.json",
                                            "merges.txt",
                                            "added_tokens.json",
                                            chat_template_file,
                                            tool_template_file,
                                            "special_tokens_map.json",
                                            "generation_config.json",
                                            "chat_template.json",
                                            "preprocessor_config.json",
                                            "processor_config.json",
                                            "video_preprocessor_config.json"};

}  // namespace troupe::lm
