#include "files/adapter_json.hpp"

#include <set>

namespace troupe::lm {
namespace {

/// PEFT gains settings often, and each is off while it is null, false or empty. So any that is on
/// and not known here is refused.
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
                                           "use_rslora"};
  for (const auto& [key, value] : json.items()) {
    if (known.contains(key) || value.empty() || value == false) continue;
    throw InputError("{} is {}, which is not supported", excerpt(key), excerpt(value));
  }
}

}  // namespace

Adapter parse_adapter(const Json& json) {
  refuse_unless(json, "peft_type", "LORA");
  refuse_unless(json, "task_type", "CAUSAL_LM");
  refuse_unless(json, "bias", "none");
  // The other ways to start change the base's weights too.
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
  if (const auto revision = setting<std::string>(json, "revision", ""); !revision.empty()) {
    adapter.base += "@" + revision;
  }
  return adapter;
}

std::string format_adapter(const ModelConfig& config, const std::string& base) {
  const Lora& lora = config.lora;
  const size_t at = base.starts_with('/') ? std::string::npos : base.find('@');
  const Json json{{"peft_type", "LORA"},
                  {"task_type", "CAUSAL_LM"},
                  {"base_model_name_or_path", base.substr(0, at)},
                  {"revision", at == std::string::npos ? Json() : Json(base.substr(at + 1))},
                  {"r", lora.rank},
                  {"lora_alpha", lora.alpha},
                  {"lora_dropout", lora.dropout},
                  {"use_rslora", lora.rank_stabilized},
                  {"target_modules", lora.targets.empty() ? config.projections() : lora.targets},
                  {"fan_in_fan_out", config.family == Family::gpt2},
                  {"bias", "none"},
                  {"inference_mode", true}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace troupe::lm
