#include "adapters/adapter_weights.hpp"

#include <algorithm>

#include "settings/family.hpp"
#include "settings/weight_sites.hpp"
#include "troupe/tensor/lazy_rows.hpp"
#include "troupe/tensor/ops.hpp"
#include "weights/expert_weights.hpp"

namespace troupe::lm {
namespace {

std::string name_in(std::string_view module, std::string_view parameter) {
  return fmt::format("{}.{}", module, parameter);
}

/// The experts' adapted projections, each with the module in which PEFT keeps its adapter. PEFT
/// wraps the experts once for each, so an earlier one lies deeper.
std::vector<std::pair<WeightSite, std::string>> adapted_experts(const ModelConfig& config) {
  std::vector<std::pair<WeightSite, std::string>> all;
  for (const WeightSite& site : weight_sites(architecture_of(config))) {
    if (site.kind != WeightSite::Kind::experts || site.spec.adapter.rank == 0) continue;
    for (auto& [earlier, module] : all) {
      if (earlier.parent() == site.parent()) module += ".base_layer";
    }
    all.emplace_back(site, site.parent());
  }
  return all;
}

LazyTensor take_weight(Weights& weights, const std::string& name, const Shape& shape) {
  LazyTensor tensor = find_weight(weights, name, shape);
  weights.erase(name);
  return tensor;
}

/// `tensor` seen as `sizes`, with its dimensions in another `order`, as `shape`.
LazyTensor rearranged(const LazyTensor& tensor, const Shape& sizes, const Dims& order,
                      const Shape& shape) {
  return {shape, tensor.dtype,
          [=] { return tensor.read().reshape(sizes).permute(order).reshape(shape).contiguous(); }};
}

/// One expert's A and B from those of its parts: the As one below the other, and the Bs along a
/// diagonal.
std::pair<LazyTensor, LazyTensor> join_part_adapters(Weights& stored, const WeightSite& site,
                                                     int64_t expert) {
  struct Part {
    int64_t first_row, first_column;
    LazyTensor down, up;
  };
  const LinearSpec& spec = site.spec;
  const int64_t height = spec.out / std::ssize(spec.parts);
  std::vector<Part> parts;
  int64_t rank = 0;
  for (int64_t i = 0; i < std::ssize(spec.parts); ++i) {
    const std::string module = site.path_of(expert, spec.parts[i]);
    const auto down = stored.find(name_in(module, lora_a));
    if (down == stored.end()) continue;
    const int64_t own = row_count(down->second.shape);
    parts.push_back({i * height, rank, take_weight(stored, name_in(module, lora_a), {own, spec.in}),
                     take_weight(stored, name_in(module, lora_b), {height, own})});
    rank += own;
  }
  if (rank != spec.adapter.rank) {
    throw InputError("the adapters of expert {} in {} have the rank {} together, not {}", expert,
                     site.path, rank, spec.adapter.rank);
  }
  const auto read_down = [parts] {
    Tensors downs;
    for (const Part& part : parts) downs.push_back(part.down.read().to(DType::f32));
    return cat(downs);
  };
  const auto read_up = [parts, height, shape = Shape{spec.out, rank}] {
    const Tensor up = zeros(shape);
    for (const Part& part : parts) {
      up.narrow(0, part.first_row, height)
          .narrow(1, part.first_column, part.up.shape[1])
          .copy_(part.up.read());
    }
    return up;
  };
  return {{{rank, spec.in}, DType::f32, read_down}, {{spec.out, rank}, DType::f32, read_up}};
}

Weights take_expert_adapters(Weights& stored, const ModelConfig& config) {
  const bool is_by_expert = has_adapters_by_expert(stored, config);
  Weights own;
  for (const auto& [site, module] : adapted_experts(config)) {
    const LinearSpec& spec = site.spec;
    const int64_t rank = spec.adapter.rank;
    LazyTensor& down = own[name_in(site.path, lora_a)];
    LazyTensor& up = own[name_in(site.path, lora_b)];
    if (!is_by_expert) {
      down = take_weight(stored, name_in(module, lora_a), {spec.experts * rank, spec.in});
      up = rearranged(take_weight(stored, name_in(module, lora_b), {spec.out, rank * spec.experts}),
                      {spec.out, rank, spec.experts}, {2, 0, 1}, {spec.experts * spec.out, rank});
      continue;
    }
    std::vector<LazyTensor> downs(spec.experts);
    std::vector<LazyTensor> ups(spec.experts);
    for (int64_t i = 0; i < spec.experts; ++i) {
      std::tie(downs[i], ups[i]) = join_part_adapters(stored, site, i);
    }
    down = stacked_rows(std::move(downs));
    up = stacked_rows(std::move(ups));
  }
  return own;
}

/// Where PEFT keeps the weight of a module that it has wrapped.
std::string wrapped_weight_name(const WeightSite& site, const Lora& lora) {
  const bool is_head = site.kind == WeightSite::Kind::head;
  if (site.is_table() && !(is_head ? lora.head_tokens : lora.embedding_tokens).empty()) {
    return site.path + ".token_adapter.base_layer.weight";
  }
  return site.path + (site.spec.adapter.rank > 0 ? ".base_layer.weight" : ".weight");
}

LazyTensor with_lora(const Weights& weights, const LazyTensor& base, const WeightSite& site,
                     bool transposed) {
  const bool is_embedding = site.kind == WeightSite::Kind::embedding;
  const LazyTensor& down = weights.at(name_in(site.path, is_embedding ? lora_embedding_a : lora_a));
  const LazyTensor& up = weights.at(name_in(site.path, is_embedding ? lora_embedding_b : lora_b));
  const int64_t count = site.spec.experts;
  std::vector<LazyTensor> experts;
  for (int64_t i = 0; i < count; ++i) {
    const auto part = [=](const LazyTensor& all) {
      const int64_t rows = all.shape[0] / count;
      return open_rows(all)(i * rows, rows).to(DType::f32);
    };
    const auto read = [=, scale = site.spec.adapter.scale] {
      const Tensor change = matmul(part(up), part(down)) * scale;
      return part(base) + (transposed ? change.transpose() : change);
    };
    experts.push_back({{base.shape[0] / count, base.shape[1]}, DType::f32, read});
  }
  return count == 1 ? experts.front() : stacked_rows(std::move(experts));
}

LazyTensor with_rows(const LazyTensor& table, const std::vector<int64_t>& ids,
                     const LazyTensor& rows) {
  return {table.shape, DType::f32, [=] {
            const Tensor result = empty(table.shape).copy_(table.read());
            const Tensor trained = rows.read();
            for (int64_t i = 0; const int64_t id : ids) result[id].copy_(trained[i++]);
            return result;
          }};
}

}  // namespace

bool has_adapters_by_expert(const Weights& stored, const ModelConfig& config) {
  for (const auto& [site, module] : adapted_experts(config)) {
    for (const std::string& part : site.spec.parts) {
      if (stored.contains(name_in(site.path_of(0, part), lora_a))) return true;
    }
  }
  return false;
}

Weights from_peft_form(Weights stored, const ModelConfig& config) {
  Weights own = take_expert_adapters(stored, config);
  for (const auto& [key, tensor] : stored) {
    // With a table that has grown, PEFT also writes both of its copies under their inner names.
    if (key.ends_with(".original_module.weight") || key.ends_with(".modules_to_save.weight"))
      continue;
    std::string name = key;
    for (const std::string_view wrapper : {".token_adapter.base_layer.", ".base_layer."}) {
      if (const size_t at = name.find(wrapper); at != std::string::npos)
        name.replace(at, wrapper.size(), ".");
    }
    if (!own.emplace(name, tensor).second) throw InputError("it has '{}' twice", name);
  }
  join_experts(own, config);
  return own;
}

Weights to_peft_form(const Weights& weights, const ModelConfig& config) {
  Weights held = weights;
  std::erase_if(held, [&](const auto& entry) { return !config.lora.holds(entry.first); });
  const auto embedding = held.find(config.embedding_module() + ".weight");
  if (config.tied && embedding != held.end())
    held[name_in(head_module, "weight")] = embedding->second;

  Weights stored;
  for (const auto& [site, module] : adapted_experts(config)) {
    const LinearSpec& spec = site.spec;
    const int64_t rank = spec.adapter.rank;
    stored[name_in(module, lora_a)] =
        take_weight(held, name_in(site.path, lora_a), {spec.experts * rank, spec.in});
    stored[name_in(module, lora_b)] =
        rearranged(take_weight(held, name_in(site.path, lora_b), {spec.experts * spec.out, rank}),
                   {spec.experts, spec.out, rank}, {1, 2, 0}, {spec.out, rank * spec.experts});
  }
  for (const WeightSite& site : weight_sites(architecture_of(config))) {
    const auto weight = held.extract(site.path + ".weight");
    if (weight.empty()) continue;
    if (site.kind == WeightSite::Kind::experts) {
      const Shape shape{site.spec.experts, site.spec.out, site.spec.in};
      stored[site.path] = rearranged(weight.mapped(), shape, {0, 1, 2}, shape);
    } else {
      stored[wrapped_weight_name(site, config.lora)] = weight.mapped();
    }
  }
  stored.merge(held);
  return stored;
}

bool merged_tables_are_tied(const ModelConfig& config) {
  const Architecture model = architecture_of(config);
  return config.tied && model.embedding.adapter.rank == 0 && model.head_adapter.rank == 0;
}

Weights merge_adapter(const Weights& weights, const ModelConfig& config) {
  using enum WeightSite::Kind;
  const Architecture model = architecture_of(config);
  Weights merged = weights;
  std::erase_if(merged, [](const auto& entry) { return is_lora(entry.first); });
  for (const WeightSite& site : weight_sites(model)) {
    const bool is_follower = site.kind == head && config.tied;
    if (is_follower && merged_tables_are_tied(config)) continue;
    const std::string table = is_follower ? config.embedding_module() : site.path;
    LazyTensor weight = weights.at(table + ".weight");
    if (const auto rows = weights.find(name_in(table, lora_rows)); rows != weights.end()) {
      const Lora& lora = config.lora;
      weight = with_rows(weight, table == head_module ? lora.head_tokens : lora.embedding_tokens,
                         rows->second);
    }
    if (site.spec.adapter.rank > 0) {
      weight = with_lora(weights, weight, site,
                         site.is_table() ? site.kind == embedding : model.conventions.transposed);
    }
    merged[site.path + ".weight"] = weight;
  }
  for (auto& [name, weight] : merged) weight = converted(weight, DType::f32);
  return merged;
}

}  // namespace troupe::lm
