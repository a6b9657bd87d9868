// From a family's description to a model's layers.

#include "troupe/lm/models.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "layers/block.hpp"
#include "layers/ends.hpp"
#include "model/products.hpp"
#include "settings/family.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/pipeline/loss.hpp"

namespace troupe::lm {
namespace {

constexpr auto model_name = "language model";

/// How a stage holds each frozen weight, by its name.
std::function<Holding(const std::string&)> holdings(const ModelConfig& config) {
  return [quantization = config.quantization, projections = config.projections(),
          embedding = config.embedding_module()](const std::string& name) {
    const auto is_weight_of = [&](std::string_view module) {
      return name.ends_with(fmt::format("{}.weight", module));
    };
    const bool is_table = is_weight_of(embedding) || is_weight_of(head_module);
    if (!is_table && std::ranges::none_of(projections, is_weight_of)) return Holding::as_built;
    if (quantization == Quantization::none) return Holding::as_stored;
    // Errors in a table reach the logits undiluted, so a table keeps eight bits.
    return quantization == Quantization::int4 && !is_table ? Holding::q4 : Holding::q8;
  };
}

void freeze_all_but_adapters(LayerSpec& layer) {
  layer.build = [build = std::move(layer.build)] {
    std::unique_ptr<nn::Module> module = build();
    for (const nn::NamedTensor& named : module->named_tensors()) {
      named.tensor.requires_grad_(is_lora(named.name));
    }
    return module;
  };
}

void tie_tables(Model& model, const ModelConfig& config) {
  const auto tie = [&](std::string_view parameter) {
    model.ties.push_back({fmt::format("{}.{}", config.embedding_module(), parameter),
                          fmt::format("{}.{}", head_module, parameter)});
  };
  tie("weight");
  if (!config.lora.embedding_tokens.empty()) tie(lora_rows);
}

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
  return {
      // The blocks go with the family, since a checkpoint of format 1 has that fact to compare.
      {"the model's family",
       is_quantized ? fmt::format("{} in {}", c.family, to_string(c.quantization)) : c.family},
      {"the model's heads", fmt::format("{} and {}", c.heads, c.key_value_heads)},
      {"the model's activation", c.activation},
      {"the model's dropout",
       fmt::format("{}, {} and {}", c.embedding_dropout, c.attention_dropout, c.residual_dropout)},
      {"the model's norm epsilon", fmt::to_string(c.norm_eps)},
      {"the model's padding token", fmt::to_string(c.padding_id)},
      {"the adapter's scale and dropout",
       c.lora.rank > 0 ? fmt::format("{} and {}", c.lora.scale(), c.lora.dropout) : "none"},
      {"the adapter's tokens", Json::array({c.lora.embedding_tokens, head_tokens}).dump()},
      {"the model's attention scale", by_block(model, scale)},
      {"the model's blocks", by_block(model, order)},
      {"the model's rotation", by_block(model, describe_rotary)},
      {"the model's windows", by_block(model, window)},
  };
}

}  // namespace

Model make_model(const ModelConfig& config) {
  config.check();
  const Architecture spec = architecture_of(config);
  const auto holding = holdings(config);
  const auto finish = [&](LayerSpec& layer, std::string prefix, int64_t products) {
    layer.prefix = std::move(prefix);
    layer.cost = static_cast<double>(products);
    layer.holding = holding;
    if (config.lora.rank > 0) freeze_all_but_adapters(layer);
  };

  Model model;
  finish(model.add<EmbeddingLayer>("embedding", config, spec.conventions, spec.embedding),
         spec.body, 16 * config.width);
  for (size_t i = 0; i < spec.blocks.size(); ++i) {
    const BlockSpec& block = spec.blocks[i];
    const std::string prefix = fmt::format("{}.{}.{}", spec.body, spec.block_list, i);
    finish(
        model.add<AttentionLayer>(fmt::format("attention {}", i), config, spec.conventions, block),
        prefix, products_of(block.attention) + attention_overhead(config.width));
    finish(model.add<MlpLayer>(fmt::format("mlp {}", i), config, spec.conventions, block), prefix,
           products_of(block.mlp));
  }
  finish(model.add<HeadLayer>("head", config, spec.conventions, spec.body + "." + spec.last_norm),
         "", head_products(config));
  if (config.tied) tie_tables(model, config);
  return model;
}

ModelSpec model_spec(const ModelConfig& config) {
  ModelSpec spec(model_name, config);
  spec.identity = identity_of(config);
  return spec;
}

void register_models() {
  register_model(model_name, make_model);
  register_loss(packed_loss, [](const Batch& head, const Batch&) {
    return Loss{head[0].tensor(), head[1].integer()};
  });
}

}  // namespace troupe::lm
