#include "troupe/lm/config.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "layers/activation.hpp"
#include "settings/family.hpp"
#include "settings/weight_sites.hpp"

namespace troupe::lm {
namespace {

constexpr double max_matrix_elements = 0x1p34;

void check_size(int64_t rows, int64_t columns) {
  if (static_cast<double>(rows) * static_cast<double>(columns) <= max_matrix_elements) return;
  throw InputError("a weight of {} by {} is over the limit of 2^34 elements", rows, columns);
}

void check_heads(int64_t heads, int64_t shared) {
  if (shared > 0 && heads % shared == 0) return;
  throw InputError("{} heads do not divide among {} key-value heads", heads, shared);
}

void check_block(const BlockSpec& block, const Conventions& conventions) {
  const auto& [attention, mlp, is_parallel, dropout] = block;
  const size_t inputs = attention.inputs.size();
  if (attention.delta_net ? inputs != 4 : inputs != 3 && (inputs != 1 || attention.gated)) {
    throw InputError("this kind of attention cannot have {} input projections", inputs);
  }
  if (mlp.inputs.empty() || mlp.inputs.size() > (mlp.gated ? 2 : 1)) {
    throw InputError("this kind of MLP cannot have {} input projections", mlp.inputs.size());
  }
  if (is_parallel && (attention.delta_net || mlp.routing)) {
    throw InputError("a parallel block can have neither experts nor a DeltaNet");
  }
  if (const auto& net = attention.delta_net) {
    check_heads(net->value_heads, net->key_heads);
  } else {
    check_heads(attention.heads, attention.key_value_heads);
  }
  if (!mlp.routing) return;
  if (mlp.routing->chosen < 1 || mlp.routing->chosen > mlp.routing->router.out) {
    throw InputError("a token cannot choose {} of {} experts", mlp.routing->chosen,
                     mlp.routing->router.out);
  }
  if (conventions.transposed || mlp.output.biased ||
      std::ranges::any_of(mlp.inputs, &LinearSpec::biased)) {
    throw InputError("experts can have neither biases nor transposed weights");
  }
}

void check_trained_tokens(std::vector<int64_t> ids, int64_t vocabulary) {
  std::ranges::sort(ids);
  if (!ids.empty() && (ids.front() < 0 || ids.back() >= vocabulary)) {
    throw InputError("LoRA cannot train the row of token {} in a vocabulary of {}",
                     ids.front() < 0 ? ids.front() : ids.back(), vocabulary);
  }
  if (const auto twice = std::ranges::adjacent_find(ids); twice != ids.end()) {
    throw InputError("LoRA's trained tokens list {} twice", *twice);
  }
}

/// Each name once, in the order of the layers.
std::vector<std::string> names_of(const std::vector<WeightSite>& sites) {
  std::vector<std::string> names;
  for (const WeightSite& site : sites) {
    if (std::ranges::count(names, site.spec.name) == 0) names.push_back(site.spec.name);
  }
  return names;
}

}  // namespace

std::string_view to_string(Quantization quantization) {
  if (quantization == Quantization::none) return "none";
  return quantization == Quantization::int8 ? "int8" : "int4";
}

double Lora::scale(Size size) const {
  return size.alpha / (rank_stabilized ? std::sqrt(size.rank) : static_cast<double>(size.rank));
}

bool Lora::saves(std::string_view parameter) const {
  return std::ranges::any_of(saved_modules, [&](const std::string& module) {
    return fmt::format(".{}", parameter).find(fmt::format(".{}.", module)) != std::string::npos;
  });
}

bool Lora::holds(std::string_view parameter) const {
  return trains(parameter) || std::ranges::count(replaced_weights, parameter) > 0;
}

void ModelConfig::check() const {
  if (layers < 1 || heads < 1)
    throw InputError("a model cannot have {} layers and {} heads", layers, heads);
  const Architecture model = architecture_of(*this);
  if (std::ssize(model.blocks) != layers) {
    throw InputError("the family describes {} blocks for {} layers", model.blocks.size(), layers);
  }
  for (const BlockSpec& block : model.blocks) check_block(block, model.conventions);
  check_size(vocabulary, width);
  if (!model.embedding.positions.empty()) check_size(positions, width);
  const std::vector<WeightSite> sites = weight_sites(model);
  for (const WeightSite& site : sites) check_size(site.spec.experts * site.spec.out, site.spec.in);
  find_activation(activation);
  check_trained_tokens(lora.embedding_tokens, vocabulary);
  check_trained_tokens(lora.head_tokens, vocabulary);
  if (tied && !lora.head_tokens.empty() && lora.head_tokens != lora.embedding_tokens) {
    throw InputError("the head is tied to the embedding, so LoRA must train the same rows in both");
  }
  for (const std::string& target : lora.targets) {
    if (std::ranges::any_of(sites, [&](const WeightSite& site) { return site.is_named(target); }))
      continue;
    throw InputError("LoRA cannot adapt '{}'; the projections are {}", target,
                     fmt::join(names_of(sites), ", "));
  }
}

std::vector<std::string> ModelConfig::projections() const {
  std::vector<WeightSite> sites = weight_sites(architecture_of(*this));
  std::erase_if(sites, std::not_fn(&WeightSite::is_usual_target));
  return names_of(sites);
}

std::string ModelConfig::embedding_module() const {
  const Architecture model = architecture_of(*this);
  return model.body + "." + model.embedding.tokens;
}

bool ModelConfig::adapts_table(std::string_view module) const {
  return std::ranges::any_of(weight_sites(architecture_of(*this)), [&](const WeightSite& site) {
    return site.path == module && (site.spec.adapter.rank > 0 || lora.saves(site.path + ".weight"));
  });
}

int64_t ModelConfig::short_context() const {
  for (const BlockSpec& block : architecture_of(*this).blocks) {
    const std::optional<Rotary>& rotary = block.attention.rotary;
    if (rotary && rotary->scaling == Rotary::Scaling::longrope) return rotary->original_positions;
  }
  return 0;
}

void ModelConfig::set_router_loss(double weight) {
  const auto has_router = [](const BlockSpec& block) { return block.mlp.routing.has_value(); };
  if (std::ranges::none_of(architecture_of(*this).blocks, has_router)) {
    throw InputError("the model has no experts, so it has no router loss to weigh");
  }
  Json all = parse_object(settings);
  all["output_router_logits"] = weight > 0;
  all["router_aux_loss_coef"] = weight;
  settings = all.dump();
}

}  // namespace troupe::lm
