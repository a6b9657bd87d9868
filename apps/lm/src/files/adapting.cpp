// A model with an adapter: a new one, or one that PEFT has stored.

#include "files/adapting.hpp"

#include <set>

#include "adapters/adapter_json.hpp"
#include "adapters/adapter_weights.hpp"
#include "settings/family.hpp"
#include "settings/weight_sites.hpp"
#include "troupe/tensor/lazy_rows.hpp"
#include "weights/stored_names.hpp"

namespace troupe::lm {
namespace {

/// The full names of the modules that `lora` saves. Tied tables are saved together.
std::vector<std::string> saved_paths(const Lora& lora, const ModelConfig& base) {
  std::map<std::string, Shape> shapes = tensor_shapes(make_model(base));
  const std::set<std::string> tables{base.embedding_module(), std::string(head_module)};
  for (const std::string& table : tables) shapes[table + ".weight"];
  const std::vector<WeightSite> sites = weight_sites(architecture_of(base));
  std::set<std::string> paths;
  for (const std::string& given : lora.saved_modules) {
    const std::string module = in_text_model(given, base);
    bool is_found = false;
    for (const auto& [name, shape] : shapes) {
      const size_t at = ("." + name).find("." + module + ".");
      if (at == std::string::npos) continue;
      std::string path = name.substr(0, at + module.size());
      for (const WeightSite& site : sites) {
        // To PEFT, the experts' projections are parameters of one module.
        if (site.kind == WeightSite::Kind::experts && site.path == path) path = site.parent();
      }
      paths.insert(path);
      if (base.tied && tables.contains(path)) paths.insert(tables.begin(), tables.end());
      is_found = true;
    }
    if (!is_found) throw InputError("the model has no module '{}' to train in full", module);
  }
  return {paths.begin(), paths.end()};
}

/// Earlier versions of PEFT also saved a module whose name ends in one of modules_to_save within a
/// word, such as "input_layernorm" for "norm".
void add_loosely_saved(const Weights& stored, Lora& lora) {
  for (const std::string& module : std::vector(lora.saved_modules)) {
    for (const auto& [name, weight] : stored) {
      const size_t at = name.find(module + ".");
      if (at == std::string::npos || lora.trains(name)) continue;
      lora.saved_modules.push_back(name.substr(0, at + module.size()));
    }
  }
}

}  // namespace

void check_weights(const Weights& weights, const ModelConfig& config) {
  const std::map<std::string, Shape> wanted = tensor_shapes(make_model(config));
  for (const auto& [name, shape] : wanted) find_weight(weights, name, shape);
  for (const auto& [name, tensor] : weights) {
    if (!wanted.contains(name)) throw InputError("the model has no tensor '{}'", name);
  }
}

void apply_adapter(ModelFolder& model, const std::string& settings, const Weights& stored) {
  const std::string embedding = model.config.embedding_module() + ".weight";
  const std::string head = fmt::format("{}.weight", head_module);
  const Weights renamed = in_own_names(stored, model.config, model.adapter_parts);
  const bool was_tied = model.config.tied;
  ModelConfig& config = model.config;
  config = parse_adapter(parse_adapter_settings(settings), config, model.adapter_parts.body);
  // Adapters of single experts are saved in today's form, which needs other settings.
  if (!has_adapters_by_expert(renamed, config)) model.adapter_text = settings;

  Weights own = from_peft_form(renamed, config);
  add_loosely_saved(own, config.lora);
  if (config.tied) drop_tied_head(own, config);
  if (was_tied && !config.tied && model.weights.contains(embedding)) {
    model.weights[head] = model.weights.at(embedding);
  }
  for (const auto& [name, weight] : model.weights) {
    if (!config.lora.saves(name) || own.contains(name)) continue;
    throw InputError("modules_to_save covers '{}', but the adapter has no such tensor", name);
  }
  // Whoever adds tokens saves the larger tables with the adapter.
  for (const std::string& table : {embedding, head}) {
    if (own.contains(table)) config.vocabulary = row_count(own.at(table).shape);
  }
  for (const auto& [name, weight] : own) {
    if (!config.lora.trains(name)) {
      if (name != embedding && name != head)
        throw InputError("'{}' is no part of an adapter", name);
      if (model.weights.contains(name) && has_same_values(weight, model.weights.at(name))) continue;
      config.lora.replaced_weights.push_back(name);
    }
    model.weights[name] = weight;
  }
  check_weights(model.weights, config);
}

void ModelFolder::add_adapter(const Lora& lora) {
  std::vector<std::string> paths = saved_paths(lora, config);
  config.lora = lora;
  config.lora.saved_modules = std::move(paths);
  for (std::string& target : config.lora.targets) target = in_text_model(target, config);
  config.check();
  const auto is_adapted = [](const WeightSite& site) { return site.spec.adapter.rank > 0; };
  if (std::ranges::none_of(weight_sites(architecture_of(config)), is_adapted)) {
    throw InputError("all of LoRA's targets are to be trained in full, which leaves it none");
  }
  const bool is_alone = other_parts.body.empty() || find_family(config.family).is_loaded_alone;
  adapter_parts = {is_alone ? "" : multimodal_body};
}

ModelFolder ModelFolder::merged() const {
  if (!adapter_parts.weights.empty()) {
    throw InputError("the adapter has '{}', outside the language model; merge it with PEFT",
                     adapter_parts.weights.begin()->first);
  }
  ModelFolder result = *this;
  result.weights = merge_adapter(weights, config);
  result.config.tied = merged_tables_are_tied(config);
  result.config.lora = {};
  result.adapter_text.clear();
  return result;
}

}  // namespace troupe::lm
