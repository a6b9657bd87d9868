#include "settings/family.hpp"

#include <map>

#include <fmt/ranges.h>

namespace troupe::lm {

const Family& find_family(const std::string& name) {
  using namespace families;  // NOLINT(google-build-using-namespace)
  static const std::map<std::string, Family> all = [] {
    std::map<std::string, Family> by_name;
    for (Definition* define : std::vector<Definition*>{TROUPE_FAMILIES}) {
      Family family = define();
      by_name.emplace(std::string(family.defaults.family), std::move(family));
    }
    return by_name;
  }();
  if (const auto found = all.find(name); found != all.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(all.size());
  for (const auto& [known, family] : all) names.push_back(known);
  throw InputError("model_type is {}, but only {} are supported", excerpt(name),
                   fmt::join(names, ", "));
}

Architecture architecture_of(const ModelConfig& config) {
  return find_family(config.family).describe(config, parse_object(config.settings));
}

}  // namespace troupe::lm
