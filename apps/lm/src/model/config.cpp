#include "troupe/lm/config.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "layers/activation.hpp"
#include "settings/family.hpp"

namespace troupe::lm {
namespace {

constexpr double max_matrix_elements = 0x1p34;

bool is_named(std::string_view projection, std::string_view target) {
  return fmt::format(".{}", projection).ends_with(fmt::format(".{}", target));
}

void check_size(int64_t rows, int64_t columns) {
  if (static_cast<double>(rows) * static_cast<double>(columns) <= max_matrix_elements) return;
  throw InputError("a weight of {} by {} is over the limit of 2^34 elements", rows, columns);
}

/// Those of all the blocks.
std::vector<LinearSpec> projections_of(const Architecture& model) {
  std::vector<LinearSpec> all;
  for (const BlockSpec& block : model.blocks) {
    for (const SublayerSpec* layer :
         std::array<const SublayerSpec*, 2>{&block.attention, &block.mlp}) {
      all.insert(all.end(), layer->inputs.begin(), layer->inputs.end());
      all.push_back(layer->output);
    }
  }
  return all;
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

}  // namespace

std::string_view to_string(Quantization quantization) {
  if (quantization == Quantization::none) return "none";
  return quantization == Quantization::int8 ? "int8" : "int4";
}

double Lora::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
}

bool Lora::adapts(std::string_view projection) const {
  const auto names_it = [&](const std::string& target) { return is_named(projection, target); };
  return rank > 0 && (targets.empty() || std::ranges::any_of(targets, names_it));
}

void ModelConfig::check() const {
  if (layers < 1 || heads < 1)
    throw InputError("a model cannot have {} layers and {} heads", layers, heads);
  const Architecture model = architecture_of(*this);
  const int64_t shared = model.blocks.front().attention.key_value_heads;
  if (shared < 1 || heads % shared != 0) {
    throw InputError("{} heads do not divide among {} key-value heads", heads, shared);
  }
  check_size(vocabulary, width);
  if (!model.embedding.positions.empty()) check_size(positions, width);
  for (const LinearSpec& projection : projections_of(model))
    check_size(projection.out, projection.in);
  find_activation(activation);
  check_trained_tokens(lora.embedding_tokens, vocabulary);
  check_trained_tokens(lora.head_tokens, vocabulary);
  if (tied && !lora.head_tokens.empty() && lora.head_tokens != lora.embedding_tokens) {
    throw InputError("the head is tied to the embedding, so LoRA must train the same rows in both");
  }
  for (const std::string& target : lora.targets) {
    const auto is_it = [&](const std::string& name) { return is_named(name, target); };
    if (std::ranges::none_of(projections(), is_it)) {
      throw InputError("LoRA cannot adapt '{}'; the projections are {}", target,
                       fmt::join(projections(), ", "));
    }
  }
}

std::vector<std::string> ModelConfig::projections() const {
  std::vector<std::string> names;
  for (const LinearSpec& projection : projections_of(architecture_of(*this))) {
    if (std::ranges::count(names, projection.name) == 0) names.push_back(projection.name);
  }
  return names;
}

std::string ModelConfig::embedding_module() const {
  const Architecture model = architecture_of(*this);
  return model.body + "." + model.embedding.tokens;
}

bool ModelConfig::has_transposed_weights() const {
  return architecture_of(*this).conventions.transposed;
}

int64_t ModelConfig::short_context() const {
  for (const BlockSpec& block : architecture_of(*this).blocks) {
    const std::optional<Rotary>& rotary = block.attention.rotary;
    if (rotary && rotary->scaling == Rotary::Scaling::longrope) return rotary->original_positions;
  }
  return 0;
}

}  // namespace troupe::lm
