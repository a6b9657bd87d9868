#include "files/adapter_json.hpp"

#include <set>

namespace troupe::lm {
namespace {

/// PEFT gains settings often, and each is off while it is null, false or empty. So any unknown
/// setting that is on is refused.
void refuse_other_settings(const Json& json) {
  static const std::set<std::string> known{"auto_mapping",
                                           "base_model_name_or_path",
                                           "bias",
                                           "fan_in_fan_out",
                                           "inference_mode",
                                           "init_lora_weights",
                                           "lora_alpha",
                                           "lora_dropout",
                                           "megatron_core",
                                           "peft_type",
                                           "peft_version",
                                           "qalora_group_size",
                                           "r",
                                           "revision",
                                           "target_modules",
                                           "task_type",
                                           "trainable_token_indices",
                                           "use_rslora"};
  for (const auto& [key, value] : json.items()) {
    if (known.contains(key) || value.empty() || value == false) continue;
    throw InputError("{} is {}, which is not supported", excerpt(key), excerpt(value));
  }
}

std::vector<int64_t> parse_token_ids(const Json& list) {
  if (!list.is_array()) throw InputError("{} is not a list of token ids", excerpt(list));
  std::vector<int64_t> ids;
  for (const Json& id : list) ids.push_back(checked<int64_t>("a token", id, token_ids));
  return ids;
}

/// A list for the embedding, or an object with a list for each table.
void parse_trained_tokens(const Json& tables, Lora& lora) {
  if (tables.is_null()) return;
  if (!tables.is_object()) {
    lora.embedding_tokens = parse_token_ids(tables);
    return;
  }
  for (const auto& [name, ids] : tables.items()) {
    const bool is_head = name == head_module || name == "embed_out";
    if (!is_head && !name.ends_with("embed_tokens") && !name.ends_with("wte") &&
        !name.ends_with("embed_in")) {
      throw InputError("{} is neither the embedding nor the head", excerpt(name));
    }
    (is_head ? lora.head_tokens : lora.embedding_tokens) = parse_token_ids(ids);
  }
}

Json format_trained_tokens(const ModelConfig& config) {
  const Lora& lora = config.lora;
  Json tables;
  if (!lora.embedding_tokens.empty()) tables[config.embedding_module()] = lora.embedding_tokens;
  if (!lora.head_tokens.empty() && !config.tied)
    tables[std::string(head_module)] = lora.head_tokens;
  return tables;
}

}  // namespace

Adapter parse_adapter(const Json& json) {
  refuse_unless(json, "peft_type", "LORA");
  refuse_unless(json, "task_type", "CAUSAL_LM");
  refuse_unless(json, "bias", "none");
  // The other initializations change the base's weights too.
  if (const Json& start = member(json, "init_lora_weights"); start.is_string()) {
    refuse_unless(json, "init_lora_weights", "gaussian");
  }
  refuse_other_settings(json);

  Adapter adapter{{.rank = required<int64_t>(json, "r", {1, 4096}),
                   .alpha = required<double>(json, "lora_alpha", {0, 1e6}),
                   .dropout = setting(json, "lora_dropout", 0.0, {0, 1}),
                   .rank_stabilized = setting(json, "use_rslora", false)},
                  required<std::string>(json, "base_model_name_or_path")};
  if (member(json, "target_modules") != "all-linear") {
    for (const Json& target : list_member(json, "target_modules")) {
      adapter.lora.targets.push_back(checked<std::string>("a target", target));
    }
  }
  within("trainable_token_indices",
         [&] { parse_trained_tokens(member(json, "trainable_token_indices"), adapter.lora); });
  if (const auto revision = setting<std::string>(json, "revision", ""); !revision.empty()) {
    adapter.base += "@" + revision;
  }
  return adapter;
}

std::string format_adapter(const ModelConfig& config, const std::string& base) {
  const Lora& lora = config.lora;
  const size_t at = base.starts_with('/') ? std::string::npos : base.find('@');
  Json json{{"peft_type", "LORA"},
            {"task_type", "CAUSAL_LM"},
            {"base_model_name_or_path", base.substr(0, at)},
            {"revision", at == std::string::npos ? Json() : Json(base.substr(at + 1))},
            {"r", lora.rank},
            {"lora_alpha", lora.alpha},
            {"lora_dropout", lora.dropout},
            {"use_rslora", lora.rank_stabilized},
            {"target_modules", lora.targets.empty() ? config.projections() : lora.targets},
            {"fan_in_fan_out", config.has_transposed_weights()},
            {"bias", "none"},
            {"inference_mode", true}};
  if (const Json tokens = format_trained_tokens(config); !tokens.is_null()) {
    json["trainable_token_indices"] = tokens;
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace troupe::lm
