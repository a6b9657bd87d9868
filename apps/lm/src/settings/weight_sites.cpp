#include "settings/weight_sites.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace troupe::lm {
namespace {

/// Calls `visit(site, adapter)`, where `adapter` is the site's own in `model`.
void each_site(Architecture& model, const auto& visit) {
  using enum WeightSite::Kind;
  EmbeddingSpec& table = model.embedding;
  visit({embedding,
         model.body + "." + table.tokens,
         {.name = table.tokens, .adapter = table.adapter}},
        table.adapter);
  for (size_t i = 0; i < model.blocks.size(); ++i) {
    const auto add = [&](WeightSite::Kind kind, LinearSpec& spec) {
      visit({kind, fmt::format("{}.{}", model.block_path(i), spec.name), spec, i}, spec.adapter);
    };
    const auto add_layer = [&](WeightSite::Kind kind, SublayerSpec& layer) {
      for (LinearSpec& input : layer.inputs) add(kind, input);
      add(kind, layer.output);
    };
    MlpSpec& mlp = model.blocks[i].mlp;
    add_layer(projection, model.blocks[i].attention);
    if (mlp.routing) add(router, mlp.routing->router);
    add_layer(mlp.routing ? experts : projection, mlp);
  }
  const std::string name(head_module);
  visit({head, name, {.name = name, .adapter = model.head_adapter}}, model.head_adapter);
}

}  // namespace

bool ends_path(std::string_view path, std::string_view end) {
  return path.ends_with(end) &&
         (path.size() == end.size() || path.rbegin()[std::ssize(end)] == '.');
}

std::string WeightSite::path_of(int64_t expert, std::string_view part) const {
  return fmt::format("{}.{}.{}", parent(), expert, part);
}

bool WeightSite::is_named(std::string_view target) const {
  return ends_path(path, target) || std::ranges::any_of(spec.parts, [&](const std::string& part) {
           return ends_path(parent() + "." + part, target);
         });
}

std::vector<WeightSite> weight_sites(Architecture model) {
  std::vector<WeightSite> sites;
  each_site(model, [&](WeightSite site, AdapterSize&) { sites.push_back(std::move(site)); });
  return sites;
}

void place_adapters(const Lora& lora, Architecture& model) {
  if (lora.rank == 0) return;
  each_site(model, [&](const WeightSite& site, AdapterSize& adapter) {
    const auto names_it = [&](const std::string& target) { return site.is_named(target); };
    const bool is_target =
        lora.targets.empty() ? site.is_usual_target() : std::ranges::any_of(lora.targets, names_it);
    if (!is_target || lora.saves(site.path + ".weight")) return;
    const auto own = lora.sizes.find(site.path);
    const Lora::Size size =
        own != lora.sizes.end() ? own->second : Lora::Size{lora.rank, lora.alpha};
    adapter = {size.rank, lora.scale(size)};
  });
}

}  // namespace troupe::lm
