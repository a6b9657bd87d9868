#include "config_json.hpp"

#include <nlohmann/json.hpp>

namespace troupe::lm {
namespace {

using Json = nlohmann::json;

struct Limits {
  double low, high;
};

constexpr Limits size{1, 1 << 24};
constexpr Limits rate{0, 1};

/// The one list of settings, for reading and for writing.
void each_setting(auto& config, const auto& visit) {
  visit("vocab_size", config.vocabulary, size);
  visit("n_positions", config.positions, size);
  visit("n_embd", config.width, size);
  visit("n_inner", config.inner_width, size);
  visit("n_layer", config.layers, Limits{1, 1024});
  visit("n_head", config.heads, size);
  visit("activation_function", config.activation, Limits{});
  visit("embd_pdrop", config.embedding_dropout, rate);
  visit("attn_pdrop", config.attention_dropout, rate);
  visit("resid_pdrop", config.residual_dropout, rate);
  visit("layer_norm_epsilon", config.norm_eps, rate);
  visit("initializer_range", config.init_deviation, Limits{0, 100});
  visit("tie_word_embeddings", config.tied, Limits{});
  visit("scale_attn_weights", config.scale_by_head_width, Limits{});
  visit("scale_attn_by_inverse_layer_idx", config.scale_by_depth, Limits{});
}

template <class T>
T checked(const char* key, const Json& value, Limits limits) {
  std::string wanted;
  if constexpr (std::is_same_v<T, bool>) {
    if (!value.is_boolean()) wanted = "true or false";
  } else if constexpr (std::is_same_v<T, std::string>) {
    if (!value.is_string()) wanted = "a string";
  } else {
    constexpr bool whole = std::is_integral_v<T>;
    if (!(whole ? value.is_number_integer() : value.is_number()) ||
        value.get<double>() < limits.low || value.get<double>() > limits.high) {
      wanted =
          fmt::format("a {}number from {} to {}", whole ? "whole " : "", limits.low, limits.high);
    }
  }
  if (!wanted.empty())
    throw InputError("{} is {:.40}, but must be {}", key, value.dump(-1, ' ', true), wanted);
  return value.get<T>();
}

Json parse_object(const std::string& text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw InputError("it is UTF-16; save it as UTF-8");
  }
  const auto limit_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth > max_config_depth) throw InputError("it nests more than {} deep", max_config_depth);
    return true;
  };
  try {
    Json json = Json::parse(text, limit_depth);
    if (!json.is_object()) throw InputError("it is not a JSON object");
    return json;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.kind] the cause"
    throw InputError("it is not valid JSON: {:.200}", message.substr(message.find(' ') + 1));
  }
}

void check_architecture(const Json& json) {
  const auto refuse_unless = [&](const char* key, const Json& supported) {
    if (const Json value = json.value(key, Json()); !value.is_null() && value != supported) {
      throw InputError("{} is {:.60}, but only {} is supported", key, value.dump(-1, ' ', true),
                       supported.dump());
    }
  };
  refuse_unless("model_type", "gpt2");
  refuse_unless("add_cross_attention", false);
  refuse_unless("pruned_heads", Json::object());
  refuse_unless("quantization_config", nullptr);
  if (!json.contains("model_type") && !json.contains("n_embd")) {
    throw InputError("it has no model_type; for a GPT-2, that is \"gpt2\"");
  }
}

/// `transformers` takes these names too, and lets them win.
constexpr std::array<std::pair<const char*, const char*>, 4> synonyms{{
    {"hidden_size", "n_embd"},
    {"max_position_embeddings", "n_positions"},
    {"num_attention_heads", "n_head"},
    {"num_hidden_layers", "n_layer"},
}};

}  // namespace

Gpt2Config parse_config(const std::string& text) {
  Json json = parse_object(text);
  check_architecture(json);
  for (const auto& [synonym, key] : synonyms) {
    if (json.contains(synonym)) json[key] = json[synonym];
  }

  Gpt2Config config{.vocabulary = 50257,
                    .positions = 1024,
                    .width = 768,
                    .inner_width = 0,
                    .layers = 12,
                    .heads = 12,
                    .embedding_dropout = 0.1,
                    .attention_dropout = 0.1,
                    .residual_dropout = 0.1};
  each_setting(config, [&]<class T>(const char* key, T& setting, Limits limits) {
    const bool unset =
        !json.contains(key) || (json[key].is_null() && key == std::string_view("n_inner"));
    if (!unset) setting = checked<T>(key, json[key], limits);
  });
  if (config.inner_width == 0) config.inner_width = 4 * config.width;
  config.check();
  return config;
}

std::string format_config(const Gpt2Config& config, const std::string& original) {
  Json json = parse_object(original);
  each_setting(config, [&](const char* key, const auto& setting, Limits) { json[key] = setting; });
  json["model_type"] = "gpt2";
  json["architectures"] = {"GPT2LMHeadModel"};
  json["dtype"] = json["torch_dtype"] = "float32";
  // Left out, these would default to GPT-2's own 50256, which a smaller vocabulary does not have.
  for (const char* key : {"bos_token_id", "eos_token_id"}) {
    if (!json.contains(key) && config.vocabulary <= 50256) json[key] = nullptr;
  }
  return json.dump(2) + "\n";
}

}  // namespace troupe::lm
