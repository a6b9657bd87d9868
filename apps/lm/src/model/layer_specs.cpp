// From a family's description to a model's layers.

#include "model/layer_specs.hpp"

#include "ends/ends.hpp"
#include "layers/block.hpp"
#include "layers/delta_net.hpp"
#include "layers/experts.hpp"
#include "model/products.hpp"
#include "settings/weight_sites.hpp"

namespace troupe::lm {
namespace {

Holding holding_of(const WeightSite& site, const ModelConfig& config) {
  const Quantization quantization = config.quantization;
  if (quantization == Quantization::none || !site.spec.quantizable ||
      config.lora.saves(site.path + ".weight"))
    return Holding::as_stored;
  // Errors in a table reach the logits undiluted, so a table keeps eight bits.
  return quantization == Quantization::int4 && !site.is_table() ? Holding::q4 : Holding::q8;
}

/// How a stage holds each frozen weight, by its name.
std::function<Holding(const std::string&)> holdings(const Architecture& spec,
                                                    const ModelConfig& config) {
  const auto by_name = std::make_shared<std::map<std::string, Holding>>();
  for (const WeightSite& site : weight_sites(spec)) {
    (*by_name)[site.path + ".weight"] = holding_of(site, config);
  }
  return [by_name](const std::string& name) {
    const auto found = by_name->find(name);
    return found == by_name->end() ? Holding::as_built : found->second;
  };
}

void freeze_all_but_adapters(LayerSpec& layer, const Lora& lora) {
  layer.build = [build = std::move(layer.build), lora, prefix = layer.prefix.value_or("")] {
    std::unique_ptr<nn::Module> module = build();
    for (const nn::NamedTensor& named : module->named_tensors(prefix)) {
      named.tensor.requires_grad_(lora.trains(named.name));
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

/// Passes the routers' tally from the first layer through `mixtures` to the last.
void chain_tally(Model& model, std::vector<size_t> mixtures) {
  mixtures.push_back(model.layers.size() - 1);
  for (size_t from = 0; const size_t to : mixtures) {
    const std::string name = fmt::format("{}/{}", from, router_tally);
    model.layers[from].skips.stashes.push_back(name);
    model.layers[to].skips.pops.push_back(name);
    from = to;
  }
}

}  // namespace

Model model_of(const ModelConfig& config, const Architecture& spec) {
  const auto holding = holdings(spec, config);
  const auto finish = [&](LayerSpec& layer, std::string prefix, int64_t products) {
    layer.prefix = std::move(prefix);
    layer.cost = static_cast<double>(products);
    layer.holding = holding;
    if (config.lora.rank > 0) freeze_all_but_adapters(layer, config.lora);
  };
  const Conventions& conventions = spec.conventions;
  const bool keeps_tally = spec.router_loss > 0;

  Model model;
  std::vector<size_t> mixtures;
  finish(model.add<EmbeddingLayer>("embedding", config, conventions, spec.embedding, keeps_tally),
         spec.body, 16 * config.width);
  for (size_t i = 0; i < spec.blocks.size(); ++i) {
    const BlockSpec& block = spec.blocks[i];
    const std::string attention = fmt::format("attention {}", i);
    finish(block.attention.delta_net
               ? model.add<DeltaNetLayer>(attention, config, conventions, block)
               : model.add<AttentionLayer>(attention, config, conventions, block),
           spec.block_path(i),
           products_of(block.attention) + attention_overhead(block.attention, config.width));
    const std::string mlp = fmt::format("mlp {}", i);
    if (block.mlp.routing) mixtures.push_back(model.layers.size());
    finish(block.mlp.routing ? model.add<ExpertsLayer>(mlp, config, conventions, block, keeps_tally)
                             : model.add<MlpLayer>(mlp, config, conventions, block),
           spec.block_path(i), mlp_products(block.mlp));
  }
  const HeadSpec head{spec.body + "." + spec.last_norm, spec.head_adapter, spec.router_loss,
                      std::ssize(mixtures)};
  finish(model.add<HeadLayer>("head", config, conventions, head), "", head_products(config));
  if (keeps_tally) chain_tally(model, mixtures);
  if (config.tied) tie_tables(model, config);
  return model;
}

}  // namespace troupe::lm
