#include "files/config_json.hpp"

#include <array>

namespace troupe::lm {
namespace {

constexpr Limits sizes{1, 1 << 24};
constexpr Limits depths{1, 1024};
constexpr Limits rates{0, 1};
constexpr Limits factors{1e-6, 1e12};

/// The one list of settings, for reading and for writing.
void each_setting(auto& config, const auto& visit) {
  visit("vocab_size", config.vocabulary, sizes);
  visit("initializer_range", config.init_deviation, Limits{0, 100});
  visit("tie_word_embeddings", config.tied, Limits{});
  if (config.family == Family::gpt2) {
    visit("n_positions", config.positions, sizes);
    visit("n_embd", config.width, sizes);
    visit("n_inner", config.inner_width, Limits{1, 4 * sizes.high});
    visit("n_layer", config.layers, depths);
    visit("n_head", config.heads, sizes);
    visit("activation_function", config.activation, Limits{});
    visit("embd_pdrop", config.embedding_dropout, rates);
    visit("attn_pdrop", config.attention_dropout, rates);
    visit("resid_pdrop", config.residual_dropout, rates);
    visit("layer_norm_epsilon", config.norm_eps, rates);
    visit("scale_attn_weights", config.scale_by_head_width, Limits{});
    visit("scale_attn_by_inverse_layer_idx", config.scale_by_depth, Limits{});
    return;
  }
  visit("max_position_embeddings", config.positions, sizes);
  visit("hidden_size", config.width, sizes);
  visit("intermediate_size", config.inner_width, sizes);
  visit("num_hidden_layers", config.layers, depths);
  visit("num_attention_heads", config.heads, sizes);
  visit("num_key_value_heads", config.key_value_heads, sizes);
  visit("head_dim", config.head_width, sizes);
  visit("hidden_act", config.activation, Limits{});
  visit("attention_dropout", config.attention_dropout, rates);
  visit("rms_norm_eps", config.norm_eps, rates);
  if (config.family == Family::llama) {
    visit("attention_bias", config.attention_bias, Limits{});
    visit("mlp_bias", config.mlp_bias, Limits{});
  }
}

/// The defaults of `transformers`. A size of 0 is derived from the other sizes.
ModelConfig defaults_of(Family family) {
  if (family == Family::gpt2) {
    return {.vocabulary = 50257,
            .positions = 1024,
            .width = 768,
            .inner_width = 0,
            .layers = 12,
            .heads = 12,
            .embedding_dropout = 0.1,
            .attention_dropout = 0.1,
            .residual_dropout = 0.1};
  }
  const bool is_llama = family == Family::llama;
  return {.vocabulary = is_llama ? 32000 : 151936,
          .positions = is_llama ? 2048 : 32768,
          .width = 4096,
          .inner_width = is_llama ? 11008 : 22016,
          .layers = 32,
          .heads = 32,
          .activation = "silu",
          .norm_eps = 1e-6,
          .tied = false,
          .family = family,
          .key_value_heads = 0,
          .head_width = 0};
}

Family family_of(const Json& json) {
  // The first GPT-2 files have no model_type.
  const auto type = setting<std::string>(json, "model_type", json.contains("n_embd") ? "gpt2" : "");
  if (type.empty()) throw InputError("it has no model_type; for a GPT-2, that is \"gpt2\"");
  for (const Family family : {Family::gpt2, Family::llama, Family::qwen2}) {
    if (type == to_string(family)) return family;
  }
  throw InputError("model_type is {}, but only gpt2, llama and qwen2 are supported", excerpt(type));
}

/// The classes of `transformers` with and without the head.
std::array<const char*, 2> classes_of(Family family) {
  if (family == Family::gpt2) return {"GPT2LMHeadModel", "GPT2Model"};
  if (family == Family::llama) return {"LlamaForCausalLM", "LlamaModel"};
  return {"Qwen2ForCausalLM", "Qwen2Model"};
}

void check_architecture(const Json& json, Family family) {
  const auto [with_head, bare] = classes_of(family);
  for (const Json& name : list_member(json, "architectures")) {
    if (name == with_head || name == bare) continue;
    throw InputError("the architecture is {}, but only {} is supported", excerpt(name), with_head);
  }
  for (const Json& type : list_member(json, "layer_types")) {
    refuse_unless({{"layer_types", type}}, "layer_types", "full_attention");
  }
  refuse_unless(json, "add_cross_attention", false);
  refuse_unless(json, "auto_map", Json::object());
  refuse_unless(json, "is_causal", true);
  refuse_unless(json, "partial_rotary_factor", 1);
  refuse_unless(json, "pruned_heads", Json::object());
  refuse_unless(json, "quantization_config", nullptr);
  refuse_unless(json, "rope_interleaved", false);
  refuse_unless(json, "use_sliding_window", false);
  if (family != Family::qwen2) refuse_unless(json, "sliding_window", nullptr);
}

constexpr std::array scaling_names{"default", "linear", "llama3"};  // As in `Rotary::Scaling`.

/// Before version 5, `transformers` wrote rope_theta and rope_scaling. From version 5 on it writes
/// rope_parameters.
Rotary parse_rotary(const Json& json, int64_t positions) {
  const char* key = member(json, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  const Json& rope = member(json, key);
  if (!rope.is_null() && !rope.is_object()) throw InputError("{} is not an object", key);
  refuse_unless(rope, "partial_rotary_factor", 1);
  refuse_unless(rope, "full_attention", nullptr);
  const auto type = setting(rope, "rope_type", setting<std::string>(rope, "type", "default"));
  const auto* known = std::ranges::find(scaling_names, type);
  if (known == scaling_names.end()) {
    throw InputError("the rope_type of {} is {}, but only default, linear and llama3 are supported",
                     key, excerpt(type));
  }
  Rotary rotary{setting(rope, "rope_theta", setting(json, "rope_theta", 1e4, factors), factors),
                static_cast<Rotary::Scaling>(known - scaling_names.begin())};
  if (type != "default") rotary.factor = required<double>(rope, "factor", factors);
  if (type == "llama3") {
    rotary.low_turns = required<double>(rope, "low_freq_factor", factors);
    rotary.high_turns = required<double>(rope, "high_freq_factor", factors);
    constexpr auto original = "original_max_position_embeddings";
    rotary.original_positions =
        setting(json, original, setting(rope, original, positions, sizes), sizes);
  }
  return rotary;
}

/// Writes rope_theta and rope_scaling, which every version of `transformers` reads.
void format_rotary(const Rotary& rotary, Json& json) {
  json.erase("rope_parameters");
  json["rope_theta"] = rotary.base;
  Json& rope = json["rope_scaling"] = nullptr;
  if (rotary.scaling == Rotary::Scaling::none) return;
  rope["rope_type"] = scaling_names.at(static_cast<size_t>(rotary.scaling));
  rope["factor"] = rotary.factor;
  if (rotary.scaling == Rotary::Scaling::linear) return;
  rope["low_freq_factor"] = rotary.low_turns;
  rope["high_freq_factor"] = rotary.high_turns;
  rope["original_max_position_embeddings"] = rotary.original_positions;
}

/// For a GPT-2, `transformers` accepts the first name of each pair too, and prefers it.
constexpr std::array<std::pair<const char*, const char*>, 4> synonyms{{
    {"hidden_size", "n_embd"},
    {"max_position_embeddings", "n_positions"},
    {"num_attention_heads", "n_head"},
    {"num_hidden_layers", "n_layer"},
}};

}  // namespace

ModelConfig parse_config(Json json) {
  ModelConfig config = defaults_of(family_of(json));
  check_architecture(json, config.family);
  for (const auto& [synonym, key] : synonyms) {
    if (json.contains(synonym)) json[key] = json[synonym];
  }
  each_setting(config, [&]<class T>(const char* key, T& value, Limits limits) {
    const bool is_derived = std::is_same_v<T, int64_t> && value == T{};
    if (!json.contains(key) || (is_derived && json[key].is_null())) return;
    value = checked<T>(key, json[key], limits);
  });
  if (config.inner_width == 0) config.inner_width = 4 * config.width;
  if (config.key_value_heads == 0) config.key_value_heads = config.heads;
  if (config.head_width == 0) config.head_width = config.width / config.heads;
  if (config.family != Family::gpt2) {
    config.rotary = parse_rotary(json, config.positions);
    config.padding_id = setting<int64_t>(json, "pad_token_id", -1, {-1, sizes.high});
  }
  config.check();
  return config;
}

std::string format_config(const ModelConfig& config, Json original) {
  Json json = std::move(original);
  each_setting(config, [&](const char* key, const auto& value, Limits) { json[key] = value; });
  if (config.family != Family::gpt2) format_rotary(config.rotary, json);
  if (config.padding_id >= 0) json["pad_token_id"] = config.padding_id;
  json["model_type"] = to_string(config.family);
  json["architectures"] = {classes_of(config.family)[0]};
  json["dtype"] = json["torch_dtype"] = "float32";
  // Left out, these would default to GPT-2's own 50256, which a smaller vocabulary does not have.
  for (const char* key : {"bos_token_id", "eos_token_id"}) {
    if (!json.contains(key) && config.vocabulary <= 50256) json[key] = nullptr;
  }
  return json.dump(2) + "\n";
}

}  // namespace troupe::lm
