#include "files/config_json.hpp"

#include <algorithm>

#include "settings/family.hpp"

namespace troupe::lm {
namespace {

/// The one list of the fields that config.json has, for reading and for writing.
void each_field(const Keys& keys, auto& config, const auto& visit_present) {
  constexpr Limits rates{0, 1};
  const auto visit = [&](const char* key, auto& value, Limits limits = {}) {
    if (key != nullptr) visit_present(key, value, limits);
  };
  visit("vocab_size", config.vocabulary, sizes);
  visit("initializer_range", config.init_deviation, {0, 100});
  visit("tie_word_embeddings", config.tied);
  visit(keys.positions, config.positions, sizes);
  visit(keys.width, config.width, sizes);
  visit(keys.inner_width, config.inner_width, {1, 4 * sizes.high});
  visit(keys.layers, config.layers, {1, 1024});
  visit(keys.heads, config.heads, sizes);
  visit(keys.activation, config.activation);
  visit(keys.embedding_dropout, config.embedding_dropout, rates);
  visit(keys.attention_dropout, config.attention_dropout, rates);
  visit(keys.residual_dropout, config.residual_dropout, rates);
  visit(keys.norm_eps, config.norm_eps, rates);
  visit(keys.key_value_heads, config.key_value_heads, sizes);
  visit(keys.head_width, config.head_width, sizes);
}

const Family& family_of(const Json& json) {
  // The first published models have no model_type, and are of the default family.
  const Family& usual = find_family(ModelConfig().family);
  const auto type = setting<std::string>(json, "model_type", "");
  if (type.empty() && json.contains(usual.keys.width)) return usual;
  if (type.empty()) throw InputError("it has no model_type, such as \"{}\"", usual.defaults.family);
  return find_family(type);
}

const Family* family_inside(const Json& json) {
  return find_family_inside(setting<std::string>(json, "model_type", ""));
}

/// The language model's settings, which in a multimodal model are a part of `json`.
Json text_config_of(const Json& json) {
  const Family* family = family_inside(json);
  if (family == nullptr) return json;
  for (const Json& name : list_member(json, "architectures")) {
    const auto text = checked<std::string>("an architecture", name);
    if (text.ends_with("ForConditionalGeneration") || text.ends_with("ForCausalLM")) continue;
    throw InputError("the architecture is {}, which does not generate text", excerpt(name));
  }
  Json text = json.value("text_config", Json::object());
  if (!text.is_object()) throw InputError("text_config is not an object");
  text.emplace("model_type", family->defaults.family);
  for (const char* key :
       {"tie_word_embeddings", "eos_token_id", "quantization_config", "auto_map"}) {
    if (!member(json, key).is_null()) text[key] = json[key];
  }
  return text;
}

/// Refuses another head, and settings that would change what a family computes if it read them.
void refuse_unsupported(const Json& json, const Family& family) {
  const std::string with_head = family.class_prefix + family.head_class;
  for (const Json& name : list_member(json, "architectures")) {
    if (name == with_head || name == family.class_prefix + "Model" ||
        name == family.class_prefix + "TextModel") {
      continue;
    }
    throw InputError("the architecture is {}, but only {} is supported", excerpt(name), with_head);
  }
  const auto reads = [&](const char* key) { return std::ranges::count(family.settings, key) > 0; };
  for (const auto& [key, usual] : {std::pair<const char*, Json>("add_cross_attention", false),
                                   {"auto_map", Json::object()},
                                   {"is_causal", true},
                                   {"partial_rotary_factor", 1},
                                   {"pruned_heads", Json::object()},
                                   {"quantization_config", nullptr},
                                   {"rope_interleaved", false},
                                   {"sliding_window", nullptr},
                                   {"transformers_weights", "model.safetensors"},
                                   {"use_sliding_window", false}}) {
    if (!reads(key)) refuse_unless(json, key, usual);
  }
  if (reads("layer_types")) return;
  for (const Json& type : list_member(json, "layer_types")) {
    refuse_unless({{"layer_types", type}}, "layer_types", "full_attention");
  }
}

}  // namespace

ModelConfig parse_config(Json json) {
  json = text_config_of(json);
  const Family& family = family_of(json);
  family.respell(json);
  refuse_unsupported(json, family);

  ModelConfig config = family.defaults;
  each_field(family.keys, config, [&]<class T>(const char* key, T& value, Limits limits) {
    if (!json.contains(key)) return;
    const bool can_be_derived = key == family.keys.key_value_heads ||
                                key == family.keys.head_width ||
                                (std::is_same_v<T, int64_t> && value == T{});
    value = can_be_derived && json[key].is_null() ? T{} : checked<T>(key, json[key], limits);
  });
  if (config.inner_width == 0) config.inner_width = 4 * config.width;
  if (config.key_value_heads == 0) config.key_value_heads = config.heads;
  if (config.head_width == 0) config.head_width = config.width / config.heads;
  if (const char* key = family.keys.padding_id; key != nullptr && json.contains(key)) {
    config.padding_id = setting<int64_t>(json, key, -1, {-1, sizes.high});
  }

  Json settings = Json::object();
  for (const std::string& key : family.settings) {
    if (json.contains(key)) settings[key] = json[key];
  }
  config.settings = settings.dump();
  config.check();
  return config;
}

std::string format_config(const ModelConfig& config, const Json& original, std::string_view dtype,
                          bool keeps_other_parts) {
  const Family& family = find_family(config.family);
  Json json = text_config_of(original);
  family.respell(json);
  json.update(parse_object(config.settings));
  each_field(family.keys, config,
             [&](const char* key, const auto& value, Limits) { json[key] = value; });
  if (const char* key = family.keys.padding_id; key != nullptr) {
    json[key] = config.padding_id >= 0 ? Json(config.padding_id) : Json();
  }
  json["model_type"] = config.family;
  json["architectures"] = {family.class_prefix + family.head_class};
  json["dtype"] = json["torch_dtype"] = dtype;
  // Left out, these would take the family's defaults, which a smaller vocabulary may not have.
  for (const char* key : {"bos_token_id", "eos_token_id"}) {
    if (config.vocabulary < family.defaults.vocabulary) json.emplace(key, nullptr);
  }
  if (!keeps_other_parts || family_inside(original) == nullptr) return json.dump(2) + "\n";
  Json whole = original;
  json.erase("architectures");
  whole["text_config"] = json;
  for (const char* key : {"dtype", "torch_dtype", "tie_word_embeddings"}) whole[key] = json[key];
  return whole.dump(2) + "\n";
}

}  // namespace troupe::lm
