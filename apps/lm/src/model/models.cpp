#include "troupe/lm/models.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "ends/dpo.hpp"
#include "model/layer_specs.hpp"
#include "settings/family.hpp"
#include "settings/weight_sites.hpp"
#include "troupe/lm/dpo.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/pipeline/loss.hpp"

namespace troupe::lm {
namespace {

constexpr auto model_name = "language model";

/// What `describe` says of each block, once if that is the same for all.
std::string by_block(const Architecture& model, const auto& describe) {
  std::vector<std::string> each;
  each.reserve(model.blocks.size());
  for (const BlockSpec& block : model.blocks) each.push_back(describe(block));
  if (std::ranges::count(each, each.front()) == std::ssize(each)) return each.front();
  return fmt::format("{}", fmt::join(each, ", "));
}

std::string describe_rotary(const BlockSpec& block) {
  if (!block.attention.rotary) return "none";
  const Rotary& r = *block.attention.rotary;
  const std::string plain = fmt::format("{} features at base {}", r.width, r.base);
  if (r.scaling == Rotary::Scaling::none) return fmt::format("({})", plain);
  return fmt::format(
      "({}, scaled by {})", plain,
      Json::array({static_cast<int>(r.scaling), r.factor, r.amplitude, r.original_positions,
                   r.low_turns, r.high_turns, r.whole_bounds, r.short_factors, r.long_factors})
          .dump());
}

std::string describe_routing(const BlockSpec& block) {
  const std::optional<Routing>& routing = block.mlp.routing;
  if (!routing) return "none";
  return fmt::format("{} experts{}", routing->chosen, routing->normalized ? ", normalized" : "");
}

std::string describe_adapter(const Lora& lora, const Architecture& model) {
  if (lora.rank == 0) return "none";
  const double usual = lora.scale({lora.rank, lora.alpha});
  std::string text = fmt::format("{} and {}", usual, lora.dropout);
  for (const WeightSite& site : weight_sites(model)) {
    const auto [rank, scale] = site.spec.adapter;
    if (rank > 0 && scale != usual) text += fmt::format(", {} in {}", scale, site.path);
  }
  for (const std::string& module : lora.saved_modules) text += fmt::format(", all of {}", module);
  return text;
}

/// What the model computes that its tensors' shapes do not show, however its config spells that.
Facts identity_of(const ModelConfig& c) {
  const bool is_quantized = c.quantization != Quantization::none;
  const Architecture model = architecture_of(c);
  const auto& head_tokens = c.tied ? c.lora.embedding_tokens : c.lora.head_tokens;
  const auto window = [](const BlockSpec& b) { return fmt::to_string(b.attention.window); };
  const auto order = [](const BlockSpec& b) { return b.parallel ? "parallel" : "sequential"; };
  const auto scale = [](const BlockSpec& b) {
    return b.attention.scale ? fmt::to_string(*b.attention.scale) : std::string("the usual");
  };
  Facts facts{
      // The blocks go with the family, since a checkpoint of format 1 has that fact to compare.
      {"the model's family",
       is_quantized ? fmt::format("{} in {}", c.family, to_string(c.quantization)) : c.family},
      {"the model's heads", fmt::format("{} and {}", c.heads, c.key_value_heads)},
      {"the model's activation", c.activation},
      {"the model's dropout",
       fmt::format("{}, {} and {}", c.embedding_dropout, c.attention_dropout, c.residual_dropout)},
      {"the model's norm epsilon", fmt::to_string(c.norm_eps)},
      {"the model's padding token", fmt::to_string(c.padding_id)},
      {"the adapter's scale and dropout", describe_adapter(c.lora, model)},
      {"the adapter's tokens", Json::array({c.lora.embedding_tokens, head_tokens}).dump()},
      {"the model's attention scale", by_block(model, scale)},
      {"the model's blocks", by_block(model, order)},
      {"the model's rotation", by_block(model, describe_rotary)},
      {"the model's windows", by_block(model, window)},
  };
  if (const std::string routing = by_block(model, describe_routing); routing != "none") {
    facts["the model's routing"] = routing;
    facts["the weight of the routers' loss"] = fmt::to_string(model.router_loss);
  }
  return facts;
}

}  // namespace

Model make_model(const ModelConfig& config) {
  config.check();
  return model_of(config, architecture_of(config));
}

ModelSpec model_spec(const ModelConfig& config) {
  ModelSpec spec(model_name, config);
  spec.identity = identity_of(config);
  return spec;
}

void register_models() {
  register_model(model_name, make_model);
  register_loss(dpo_loss, preference_loss);
  register_loss(packed_loss, [](const Batch& head, const Batch&) {
    Loss loss{head[0].tensor(), head[1].integer()};
    if (head.size() > 2) loss.metrics["router_loss"] = head[2].tensor();
    return loss;
  });
}

}  // namespace troupe::lm
