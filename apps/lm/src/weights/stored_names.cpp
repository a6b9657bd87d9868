#include "weights/stored_names.hpp"

#include <algorithm>

#include <fnmatch.h>

#include "settings/family.hpp"
#include "troupe/tensor/lazy_rows.hpp"
#include "troupe/tensor/reductions.hpp"

namespace troupe::lm {
namespace {

/// The published multimodal models have a whole text model inside, with its head.
constexpr std::string_view nested_body = "language_model.model";

std::string stored_head_beside(const std::string& stored_body) {
  return fmt::format("{}{}", stored_body == nested_body ? "language_model." : "", head_module);
}

bool lies_in(std::string_view name, std::string_view module) {
  return name.starts_with(module) && (name.size() == module.size() || name[module.size()] == '.');
}

/// Returns whether `name` was in the module `from`.
bool move_module(std::string& name, std::string_view from, std::string_view to) {
  if (!lies_in(name, from)) return false;
  name.replace(0, from.size(), to);
  return true;
}

std::string without_wrappers(std::string name) {
  for (const std::string_view wrapper : {"base_model.model.", "_orig_mod."}) {
    if (name.starts_with(wrapper)) name.erase(0, wrapper.size());
  }
  return name;
}

std::string find_stored_body(const Weights& stored) {
  for (const auto& [key, tensor] : stored) {
    for (const std::string_view body : {nested_body, std::string_view(multimodal_body)}) {
      const std::string name = without_wrappers(key);
      if (lies_in(name, body)) return std::string(body);
      if (lies_in(name, "language_model")) return std::string(nested_body);
    }
  }
  return "";
}

bool is_unused(const std::string& name, const Family& family) {
  const auto matches = [&](const std::string& pattern) {
    return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  return name.ends_with("rotary_emb.inv_freq") ||
         std::ranges::any_of(family.unused_weights, matches);
}

}  // namespace

std::string stored_name(std::string name, const std::string& body, const std::string& stored_body) {
  if (stored_body.empty() || move_module(name, body, stored_body)) return name;
  move_module(name, head_module, stored_head_beside(stored_body));
  return name;
}

Weights in_own_names(const Weights& stored, const ModelConfig& config, OtherParts& others) {
  const Family& family = find_family(config.family);
  const std::string body = architecture_of(config).body;
  others = {find_stored_body(stored)};
  Weights weights;
  for (const auto& [key, tensor] : stored) {
    std::string name = without_wrappers(key);
    if (others.body.empty()) {
      if (is_unused(name, family)) continue;
      move_module(name, family.stored_head, head_module);
      if (!lies_in(name, body) && !lies_in(name, head_module)) name.insert(0, body + ".");
    } else if (!move_module(name, others.body, body) &&
               !move_module(name, stored_head_beside(others.body), head_module)) {
      others.weights[name] = tensor;
      continue;
    }
    if (is_unused(name, family)) continue;
    if (!is_floating(tensor.dtype)) throw InputError("the tensor '{}' is {}", key, tensor.dtype);
    if (!weights.emplace(name, tensor).second) throw InputError("it has '{}' twice", name);
  }
  return weights;
}

Weights in_stored_names(const Weights& own, const ModelConfig& config, const OtherParts& others) {
  const std::string body = architecture_of(config).body;
  const std::string& stored_head = find_family(config.family).stored_head;
  Weights stored = others.weights;
  for (const auto& [key, tensor] : own) {
    std::string name = stored_name(key, body, others.body);
    // An adapter has the names of the modules in memory, where every head has the usual one.
    if (config.lora.rank == 0) move_module(name, head_module, stored_head);
    stored[name] = tensor;
  }
  return stored;
}

void drop_tied_head(Weights& weights, const ModelConfig& config) {
  for (const std::string_view parameter : {std::string_view("weight"), lora_rows}) {
    const std::string embedding = fmt::format("{}.{}", config.embedding_module(), parameter);
    const auto head = weights.extract(fmt::format("{}.{}", head_module, parameter));
    if (head.empty()) continue;
    const auto [kept, is_alone] = weights.try_emplace(embedding, head.mapped());
    if (is_alone || has_same_values(kept->second, head.mapped())) continue;
    throw InputError(
        "'{}' differs from '{}', to which it is tied; set tie_word_embeddings to false", head.key(),
        embedding);
  }
}

bool has_same_values(const LazyTensor& a, const LazyTensor& b) {
  if (a.shape != b.shape) return false;
  const RowReader left = open_rows(a);
  const RowReader right = open_rows(b);
  for (int64_t first = 0, count = 0; first < row_count(a.shape); first += count) {
    count = piece_rows(a.shape, a.dtype, first);
    if (!equal(left(first, count), right(first, count))) return false;
  }
  return true;
}

}  // namespace troupe::lm
