// From a family's description to a model's layers.

#include "troupe/lm/models.hpp"

#include <algorithm>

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

/// The settings that the tensors' shapes do not show.
Facts identity_of(const ModelConfig& c) {
  const bool is_quantized = c.quantization != Quantization::none;
  Facts facts{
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
      {"the adapter's tokens", Json::array({c.lora.embedding_tokens, c.lora.head_tokens}).dump()},
  };
  const Json settings = parse_object(c.settings);
  for (const std::string& key : find_family(c.family).settings) {
    facts["the model's " + key] = settings.contains(key) ? settings[key].dump() : "the default";
  }
  return facts;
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
