// Rotary positions in config.json.

#include <cmath>

#include "troupe/lm/common_blocks.hpp"

namespace troupe::lm {
namespace {

constexpr auto original_key = "original_max_position_embeddings";

std::string rope_type(const Json& rope) {
  return setting(rope, "rope_type", setting<std::string>(rope, "type", "default"));
}

void parse_llama3(const Json& rope, Rotary& rotary) {
  rotary.scaling = Rotary::Scaling::llama3;
  rotary.factor = required<double>(rope, "factor", factors);
  rotary.low_turns = required<double>(rope, "low_freq_factor", factors);
  rotary.high_turns = required<double>(rope, "high_freq_factor", factors);
  if (rotary.high_turns > rotary.low_turns) return;
  throw InputError("high_freq_factor {} must be above low_freq_factor {}", rotary.high_turns,
                   rotary.low_turns);
}

void parse_yarn(const Json& rope, Rotary& rotary) {
  if (rotary.base <= 1) throw InputError("yarn needs a rope_theta above 1, not {}", rotary.base);
  rotary.scaling = Rotary::Scaling::yarn;
  rotary.low_turns = setting(rope, "beta_slow", 1.0, factors);
  rotary.high_turns = setting(rope, "beta_fast", 32.0, factors);
  rotary.whole_bounds = setting(rope, "truncate", true);
  const auto amplitude = [&](double strength) {
    return 1 + 0.1 * strength * std::log(std::max(rotary.factor, 1.0));
  };
  const double over = setting(rope, "mscale", 0.0, {0, 1e6});
  const double under = setting(rope, "mscale_all_dim", 0.0, {0, 1e6});
  rotary.amplitude =
      setting(rope, "attention_factor",
              over > 0 && under > 0 ? amplitude(over) / amplitude(under) : amplitude(1), factors);
}

void parse_longrope(const Json& rope, Rotary& rotary) {
  const auto each_pair = [&](const char* key) {
    std::vector<double> values;
    for (const Json& value : list_member(rope, key)) {
      values.push_back(checked<double>(key, value, factors));
    }
    if (std::ssize(values) == rotary.width / 2) return values;
    throw InputError("{} has {} numbers, but must have {}", key, values.size(), rotary.width / 2);
  };
  rotary.scaling = Rotary::Scaling::longrope;
  rotary.short_factors = each_pair("short_factor");
  rotary.long_factors = each_pair("long_factor");
  const double growth =
      rotary.factor > 1 ? std::log(rotary.factor) / std::log(rotary.original_positions) : 0;
  rotary.amplitude = setting(rope, "attention_factor", std::sqrt(1 + growth), factors);
}

}  // namespace

std::vector<std::string> with_rotary_keys(std::vector<std::string> others) {
  others.insert(others.end(), {"rope_theta", "rope_scaling", original_key});
  return others;
}

void respell_rotary(Json& config) {
  const char* key = member(config, "rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  Json rope = member(config, key);
  if (!rope.is_null() && !rope.is_object()) throw InputError("{} is not an object", key);
  refuse_unless(rope, "full_attention", nullptr);
  for (const char* name : {"rope_theta", "partial_rotary_factor"}) {
    if (!rope.contains(name)) continue;
    config[name] = rope[name];
    rope.erase(name);
  }
  config.erase("rope_parameters");
  const bool is_plain =
      rope_type(rope) == "default" && rope.size() == rope.count("rope_type") + rope.count("type");
  config["rope_scaling"] = is_plain ? Json() : rope;
}

Rotary parse_rotary(const ModelConfig& config, const Json& settings, double default_base,
                    double fraction) {
  const Json& rope = member(settings, "rope_scaling");
  Rotary rotary{.width = static_cast<int64_t>(static_cast<double>(config.head_width) * fraction),
                .base = setting(settings, "rope_theta", default_base, factors)};
  if (rotary.width < 2 || rotary.width % 2 != 0) {
    throw InputError("rotary positions need an even width, not {}: a fraction {} of a head's {}",
                     rotary.width, fraction, config.head_width);
  }
  const std::string type = rope_type(rope);
  // Dynamic scaling begins only past the model's positions, which no text here may exceed.
  if (type == "default" || type == "dynamic") return rotary;

  constexpr Limits originals{2, sizes.high};
  rotary.original_positions = setting(
      settings, original_key, setting(rope, original_key, config.positions, originals), originals);
  const double stretch =
      static_cast<double>(config.positions) / static_cast<double>(rotary.original_positions);
  rotary.factor = setting(rope, "factor", stretch, factors);
  if (type == "linear") {
    rotary.scaling = Rotary::Scaling::linear;
    rotary.factor = required<double>(rope, "factor", factors);
  } else if (type == "llama3") {
    parse_llama3(rope, rotary);
  } else if (type == "yarn") {
    parse_yarn(rope, rotary);
  } else if (type == "longrope") {
    parse_longrope(rope, rotary);
  } else {
    throw InputError(
        "the rope_type is {}, but only default, linear, dynamic, llama3, yarn and longrope are "
        "supported",
        excerpt(type));
  }
  return rotary;
}

}  // namespace troupe::lm
