#include "adapters/adapter_json.hpp"

#include <set>

#include "adapters/targets.hpp"
#include "settings/family.hpp"
#include "weights/stored_names.hpp"

namespace troupe::lm {
namespace {

/// PEFT gains settings often, and each is off while it is null, false or empty. So any unknown
/// setting that is on is refused.
void refuse_other_settings(const Json& json) {
  static const std::set<std::string> known{"alpha_pattern",
                                           "auto_mapping",
                                           "base_model_name_or_path",
                                           "bias",
                                           "ensure_weight_tying",
                                           "exclude_modules",
                                           "fan_in_fan_out",
                                           "inference_mode",
                                           "init_lora_weights",
                                           "layers_pattern",
                                           "layers_to_transform",
                                           "lora_alpha",
                                           "lora_dropout",
                                           "megatron_core",
                                           "modules_to_save",
                                           "peft_type",
                                           "peft_version",
                                           "qalora_group_size",
                                           "r",
                                           "rank_pattern",
                                           "revision",
                                           "target_modules",
                                           "target_parameters",
                                           "task_type",
                                           "trainable_token_indices",
                                           "use_rslora"};
  for (const auto& [key, value] : json.items()) {
    if (known.contains(key) || value.empty() || value == false) continue;
    throw InputError("{} is {}, which is not supported", excerpt(key), excerpt(value));
  }
}

Lora parse_scalars(const Json& json) {
  return {.rank = required<int64_t>(json, "r", lora_ranks),
          .alpha = required<double>(json, "lora_alpha", lora_alphas),
          .dropout = setting(json, "lora_dropout", 0.0, {0, 1}),
          .rank_stabilized = setting(json, "use_rslora", false)};
}

constexpr std::array pattern_keys{"rank_pattern", "alpha_pattern"};

std::vector<int64_t> parse_token_ids(const Json& list) {
  if (!list.is_array()) throw InputError("{} is not a list of token ids", excerpt(list));
  std::vector<int64_t> ids;
  for (const Json& id : list) ids.push_back(checked<int64_t>("a token", id, token_ids));
  return ids;
}

/// A list for the embedding, or an object with a list for each table.
void parse_trained_tokens(const Json& tables, ModelConfig& config) {
  if (tables.is_null()) return;
  if (!tables.is_object()) {
    config.lora.embedding_tokens = parse_token_ids(tables);
    return;
  }
  for (const auto& [key, ids] : tables.items()) {
    const std::string name = in_text_model(key, config);
    const bool is_head = name == head_module;
    if (!is_head && !config.embedding_module().ends_with(name)) {
      throw InputError("{} is neither the embedding nor the head", excerpt(key));
    }
    (is_head ? config.lora.head_tokens : config.lora.embedding_tokens) = parse_token_ids(ids);
  }
}

Json format_trained_tokens(const ModelConfig& config, const std::string& embedding) {
  const Lora& lora = config.lora;
  Json tables;
  if (!lora.embedding_tokens.empty()) tables[embedding] = lora.embedding_tokens;
  if (!lora.head_tokens.empty() && !config.tied)
    tables[std::string(head_module)] = lora.head_tokens;
  return tables;
}

bool saves_a_table(const ModelConfig& config) {
  return config.lora.saves(config.embedding_module() + ".weight") ||
         config.lora.saves(fmt::format("{}.weight", head_module));
}

/// PEFT trains copies of the modules that it saves, which are tied only on request.
void settle_tie(const Json& json, ModelConfig& config) {
  if (!config.tied) return;
  if (!setting(json, "ensure_weight_tying", false)) {
    config.tied = !saves_a_table(config);
  } else if (saves_a_table(config)) {
    config.lora.saved_modules.push_back(config.embedding_module());
  } else if (config.adapts_table(config.embedding_module()) || config.adapts_table(head_module)) {
    throw InputError("ensure_weight_tying is not supported for LoRA on the embedding or the head");
  }
}

}  // namespace

std::string in_text_model(std::string module, const ModelConfig& config) {
  constexpr std::string_view inner = "language_model.";
  if (const size_t at = module.find(inner); at != std::string::npos) module.erase(at, inner.size());
  return module == find_family(config.family).stored_head ? std::string(head_module) : module;
}

Json parse_adapter_settings(std::string_view text) {
  Json json = parse_object(text);
  for (const char* key : pattern_keys) {
    const Json values = member(json, key);
    if (values.is_null()) continue;
    if (!values.is_object()) throw InputError("{} is not an object", key);
    json[key] = Json::array();
    for (const std::string& pattern : keys_in_order(text, key)) {
      json[key].push_back(Json::array({pattern, member(values, pattern)}));
    }
  }
  return json;
}

std::string parse_adapter_base(const Json& json) {
  refuse_unless(json, "peft_type", "LORA");
  refuse_unless(json, "task_type", "CAUSAL_LM");
  refuse_unless(json, "bias", "none");
  // The other initializations change the base's weights too.
  if (const Json& start = member(json, "init_lora_weights");
      start.is_string() && start != "orthogonal") {
    refuse_unless(json, "init_lora_weights", "gaussian");
  }
  refuse_other_settings(json);
  parse_scalars(json);
  const auto revision = setting<std::string>(json, "revision", "");
  return required<std::string>(json, "base_model_name_or_path") + (revision.empty() ? "" : "@") +
         revision;
}

ModelConfig parse_adapter(const Json& json, ModelConfig base, const std::string& stored_body) {
  ModelConfig config = std::move(base);
  config.lora = parse_scalars(json);
  for (const Json& module : list_member(json, "modules_to_save")) {
    config.lora.saved_modules.push_back(
        in_text_model(checked<std::string>("one of modules_to_save", module), config));
  }
  parse_targets(json, stored_body, config);
  within("trainable_token_indices",
         [&] { parse_trained_tokens(member(json, "trainable_token_indices"), config); });
  settle_tie(json, config);
  return config;
}

std::string format_adapter(const ModelConfig& config, const std::string& base,
                           const std::string& stored_body, const Json& original) {
  const Lora& lora = config.lora;
  Json json = original;
  if (original.is_null()) {
    json = format_targets(config, stored_body);
    const Architecture model = architecture_of(config);
    json["fan_in_fan_out"] = model.conventions.transposed;
    for (const std::string& module : lora.saved_modules) {
      json["modules_to_save"].push_back(stored_name(module, model.body, stored_body));
    }
    if (config.tied && saves_a_table(config)) json["ensure_weight_tying"] = true;
    const std::string embedding = stored_name(config.embedding_module(), model.body, stored_body);
    if (const Json tokens = format_trained_tokens(config, embedding); !tokens.is_null()) {
      json["trainable_token_indices"] = tokens;
    }
  }
  const size_t at = base.starts_with('/') ? std::string::npos : base.find('@');
  json.update({{"peft_type", "LORA"},
               {"task_type", "CAUSAL_LM"},
               {"base_model_name_or_path", base.substr(0, at)},
               {"revision", at == std::string::npos ? Json() : Json(base.substr(at + 1))},
               {"r", lora.rank},
               {"lora_alpha", lora.alpha},
               // PEFT loads no adapter that has both dropout and experts.
               {"lora_dropout", member(json, "target_parameters").empty() ? lora.dropout : 0},
               {"use_rslora", lora.rank_stabilized},
               {"bias", "none"},
               {"inference_mode", true}});
  nlohmann::ordered_json ordered = json;
  for (const char* key : pattern_keys) {
    if (member(json, key).is_null()) continue;
    ordered[key] = Json::object();
    for (const Json& pair : json[key]) ordered[key][pair[0].get<std::string>()] = pair[1];
  }
  return ordered.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace troupe::lm
