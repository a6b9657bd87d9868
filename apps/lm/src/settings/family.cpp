#include "settings/family.hpp"

#include <map>

#include <fmt/ranges.h>

#include "settings/built_in_families.hpp"
#include "settings/weight_sites.hpp"

namespace troupe::lm {
namespace {

std::map<std::string, Family>& all_families() {
  using namespace families;  // NOLINT(google-build-using-namespace)
  static std::map<std::string, Family> all = [] {
    std::map<std::string, Family> by_name;
    for (Definition* define : std::vector<Definition*>{TROUPE_FAMILIES}) {
      Family family = define();
      by_name.emplace(std::string(family.defaults.family), std::move(family));
    }
    return by_name;
  }();
  return all;
}

}  // namespace

void register_family(const Family& family) {
  const std::string& name = family.defaults.family;
  if (family.describe == nullptr || family.respell == nullptr) {
    throw InputError("register_family: the family '{}' needs `describe` and `respell`", name);
  }
  if (!all_families().emplace(name, family).second) {
    throw InputError("register_family: there is a family '{}' already; set defaults.family", name);
  }
}

const Family& find_family(const std::string& name) {
  const auto& all = all_families();
  if (const auto found = all.find(name); found != all.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(all.size());
  for (const auto& [known, family] : all) names.push_back(known);
  throw InputError("model_type is {}, but only {} are supported", excerpt(name),
                   fmt::join(names, ", "));
}

const Family* find_family_inside(const std::string& model_type) {
  for (const auto& [name, family] : all_families()) {
    if (std::ranges::count(family.multimodal_types, model_type) > 0) return &family;
  }
  return nullptr;
}

Architecture architecture_of(const ModelConfig& config) {
  Architecture model = find_family(config.family).describe(config, parse_object(config.settings));
  place_adapters(config.lora, model);
  return model;
}

}  // namespace troupe::lm
