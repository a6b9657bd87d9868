#include "adapters/targets.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include <fmt/ranges.h>

#include "settings/family.hpp"
#include "settings/weight_sites.hpp"
#include "text/pattern.hpp"
#include "text/unicode.hpp"
#include "weights/stored_names.hpp"

namespace troupe::lm {
namespace {

using Kind = WeightSite::Kind;

/// A list of the ends of names, or one regular expression for whole names.
class NameFilter {
 public:
  NameFilter(const Json& json, const char* key) {
    if (const Json& value = member(json, key); value.is_string()) {
      pattern_ = within(key, [&] { return Pattern::of_python(value.get<std::string>()); });
      return;
    }
    for (const Json& end : list_member(json, key)) ends_.insert(checked<std::string>(key, end));
  }

  bool is_list() const { return !pattern_; }
  bool lists(const std::string& name) const { return ends_.contains(name); }

  bool accepts(const std::string& name) const {
    if (pattern_) return pattern_->find(name, 0).has_value();
    for (size_t start = 0; !ends_.contains(name.substr(start)); ++start) {
      start = name.find('.', start);
      if (start == std::string::npos) return false;
    }
    return true;
  }

 private:
  std::optional<Pattern> pattern_;
  std::set<std::string> ends_;
};

/// rank_pattern or alpha_pattern: values by regular expressions for the ends of names.
template <class T>
class ValuesByName {
 public:
  ValuesByName(const Json& json, const char* key, T usual, Limits limits) : usual_(usual) {
    for (const Json& pair : list_member(json, key)) {
      within(key, [&] {
        values_.emplace_back(
            Pattern::of_python(fmt::format(R"((.*\.)?({}))", pair[0].get<std::string>())),
            checked<T>(excerpt(pair[0]), pair[1], limits));
      });
    }
  }

  T operator[](const std::string& name) const {
    for (const auto& [pattern, value] : values_) {
      if (pattern.find(name, 0)) return value;
    }
    return usual_;
  }

 private:
  T usual_;
  std::vector<std::pair<Pattern, T>> values_;
};

class TargetSettings {
 public:
  TargetSettings(const Json& json, const ModelConfig& config, std::string stored_body)
      : lora_(config.lora),
        body_(architecture_of(config).body),
        stored_body_(std::move(stored_body)),
        stored_head_(find_family(config.family).stored_head),
        modules_(json, "target_modules"),
        excluded_(json, "exclude_modules"),
        parameters_(json, "target_parameters"),
        ranks_(json, "rank_pattern", lora_.rank, lora_ranks),
        alphas_(json, "alpha_pattern", lora_.alpha, lora_alphas) {
    const Json& modules = member(json, "target_modules");
    takes_all_ = modules.is_string() ? folded(modules.get<std::string>()) == "all-linear"
                                     : modules.empty() && member(json, "target_parameters").empty();
    // Iterating gives a list's elements, a number itself, and nothing for null.
    for (const Json& block : member(json, "layers_to_transform")) {
      blocks_.insert(checked<int64_t>("layers_to_transform", block, {0, sizes.high}));
    }
  }

  /// Empty if the site has no adapter.
  std::optional<Lora::Size> size_of(const WeightSite& site) const {
    const std::string name = stored_name(site.path, body_, stored_body_);
    const std::string parameter = site.kind == Kind::experts ? name : name + ".weight";
    if (parameters_.accepts(parameter)) return Lora::Size{ranks_[parameter], alphas_[parameter]};
    if (site.kind == Kind::experts) return size_of_parts(site);
    if (site.kind == Kind::head && takes(site, stored_head_)) return size_at(stored_head_);
    return takes(site, name) ? size_at(name) : std::nullopt;
  }

 private:
  std::optional<Lora::Size> size_at(const std::string& name) const {
    return Lora::Size{ranks_[name], alphas_[name]};
  }

  bool takes(const WeightSite& site, const std::string& name) const {
    if (excluded_.accepts(name)) return false;
    if (takes_all_) return site.is_usual_target();
    if (!modules_.accepts(name)) return false;
    if (blocks_.empty() || !modules_.is_list() || modules_.lists(name)) return true;
    return site.block && blocks_.contains(*site.block);
  }

  /// Before `transformers` 5, each part of each expert was a module with an adapter of its own.
  /// Side by side, those of the parts make one adapter, whose rank is their sum.
  std::optional<Lora::Size> size_of_parts(const WeightSite& site) const {
    Lora::Size joined;
    std::set<double> scales;
    for (const std::string& part : site.spec.parts) {
      const std::string name = stored_name(site.path_of(0, part), body_, stored_body_);
      if (!takes(site, name)) continue;
      joined.rank += ranks_[name];
      scales.insert(lora_.scale({ranks_[name], alphas_[name]}));
    }
    if (scales.empty()) return {};
    if (scales.size() > 1) throw InputError("the parts of {} have different scales", site.path);
    joined.alpha = *scales.begin() * (lora_.rank_stabilized ? std::sqrt(joined.rank)
                                                            : static_cast<double>(joined.rank));
    return joined;
  }

  Lora lora_;
  std::string body_, stored_body_, stored_head_;
  NameFilter modules_, excluded_, parameters_;
  ValuesByName<int64_t> ranks_;
  ValuesByName<double> alphas_;
  bool takes_all_ = false;
  std::set<int64_t> blocks_;
};

std::string with_dots_escaped(std::string_view name) {
  std::string escaped;
  for (const char c : name) escaped += c == '.' ? R"(\.)" : std::string(1, c);
  return escaped;
}

}  // namespace

void parse_targets(const Json& json, const std::string& stored_body, ModelConfig& config) {
  const TargetSettings settings(json, config, stored_body);
  Lora& lora = config.lora;
  for (const WeightSite& site : weight_sites(architecture_of(config))) {
    const std::optional<Lora::Size> size = settings.size_of(site);
    if (!size) continue;
    lora.targets.push_back(site.path);
    if (size->rank != lora.rank || size->alpha != lora.alpha) lora.sizes[site.path] = *size;
  }
  if (!lora.targets.empty()) return;
  throw InputError("LoRA cannot adapt {}; the projections are {}",
                   excerpt(member(json, "target_modules")), fmt::join(config.projections(), ", "));
}

Json format_targets(const ModelConfig& config, const std::string& stored_body) {
  const Architecture model = architecture_of(config);
  const std::vector<WeightSite> sites = weight_sites(model);
  // A name that some block leaves without an adapter, or that a vision tower may have too, is given
  // in full.
  std::set<std::string> partial;
  for (const WeightSite& site : sites) {
    if (site.spec.adapter.rank == 0 || !stored_body.empty()) partial.insert(site.spec.name);
  }
  Json json;
  std::vector<std::string> modules;
  std::vector<std::string> parameters;
  for (const WeightSite& site : sites) {
    if (site.spec.adapter.rank == 0) continue;
    const std::string ending = site.kind == Kind::router ? ".weight" : "";
    const std::string path = stored_name(site.path, model.body, stored_body) + ending;
    const std::string target = partial.contains(site.spec.name) ? path : site.spec.name + ending;
    auto& list = site.kind == Kind::router || site.kind == Kind::experts ? parameters : modules;
    if (std::ranges::count(list, target) == 0) list.push_back(target);
    if (const auto own = config.lora.sizes.find(site.path); own != config.lora.sizes.end()) {
      json["rank_pattern"].push_back(Json::array({with_dots_escaped(path), own->second.rank}));
      json["alpha_pattern"].push_back(Json::array({with_dots_escaped(path), own->second.alpha}));
    }
  }
  json["target_modules"] = modules;
  if (!parameters.empty()) json["target_parameters"] = parameters;
  return json;
}

}  // namespace troupe::lm
