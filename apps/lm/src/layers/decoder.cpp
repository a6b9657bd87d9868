#include "layers/decoder.hpp"

#include <algorithm>

#include "layers/chunked_loss.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {
namespace {

Holding holding_of(const ModelConfig& config, const std::string& name) {
  const auto is_weight_of = [&](std::string_view module) {
    return name.ends_with(fmt::format("{}.weight", module));
  };
  const bool is_table = is_weight_of(config.embedding_module()) || is_weight_of(head_module);
  if (!is_table && std::ranges::none_of(config.projections(), is_weight_of)) {
    return Holding::as_built;
  }
  if (config.quantization == Quantization::none) return Holding::as_stored;
  // Errors in a table reach the logits undiluted, so a table keeps eight bits.
  return config.quantization == Quantization::int4 && !is_table ? Holding::q4 : Holding::q8;
}

}  // namespace

Tensor Layout::positions(const Tensor& x) const {
  if (packed_positions.defined()) return packed_positions;
  return arange(cached.value_or(0), cached.value_or(0) + x.size(1), 1, x.device());
}

Batch DecoderLayer::forward(const Batch& input) {
  if (input.is_atomic()) return apply(input.tensor(), {});
  if (!PackedBatch::matches(input)) {
    return {apply(input[0].tensor(), {.cached = input[1].integer()}), input[1]};
  }
  PackedBatch packed = PackedBatch::from_batch(input);
  packed.x = apply(packed.x, {.packed_positions = packed.positions, .lengths = packed.lengths});
  return packed.to_batch();
}

nn::Layer& DecoderLayer::add_norm(const char* name) {
  if (config.family == Family::gpt2) {
    return add_module<nn::LayerNorm>(name, config.width, config.norm_eps);
  }
  return add_module<nn::RmsNorm>(name, config.width, config.norm_eps);
}

nn::Layer& DecoderLayer::add_projection(const char* name, const Projection::Options& options) {
  return add_module<Projection>(name, config, name, options);
}

TokenTable& DecoderLayer::add_embedding(const char* name) {
  return add_module<TokenTable>(name, config, config.lora.embedding_tokens);
}

void DecoderLayer::check_ids(const Tensor& ids, const Layout& layout) const {
  const int64_t room = config.positions - layout.cached.value_or(0);
  if (ids.rank() != 2 ||
      (layout.lengths.empty() ? ids.size(1) : std::ranges::max(layout.lengths)) > room) {
    throw ShapeError("the ids {} are not (batch, time) with at most {} positions", ids.shape(),
                     room);
  }
}

Tensor SelfAttention::attend(const Tensor& query, const Tensor& key, const Tensor& value,
                             const Layout& layout, std::optional<double> scale) {
  const auto seen = [&](Cache& cache, const Tensor& x) {
    return layout.cached ? cache.extend(x.transpose(1, 2), *layout.cached) : x.transpose(1, 2);
  };
  const Tensor mixed = attention(query.transpose(1, 2), seen(keys_, key), seen(values_, value),
                                 {.causal = true,
                                  .dropout = is_training() ? config.attention_dropout : 0,
                                  .scale = scale,
                                  .lengths = layout.lengths});
  return mixed.transpose(1, 2).flatten(2);
}

Tensor SelfAttention::Cache::extend(const Tensor& x, int64_t position) {
  if (position > length_) {
    throw ShapeError("the cache holds {} positions, so it cannot go on from {}", length_, position);
  }
  const int64_t end = position + x.size(2);
  if (position == 0 || end > store_.size(2)) {
    const Tensor larger = empty({x.size(0), x.size(1), end + end / 2, x.size(3)}, x.options());
    if (position > 0) larger.narrow(2, 0, position).copy_(store_.narrow(2, 0, position));
    store_ = larger;
  }
  store_.narrow(2, position, x.size(2)).copy_(x.detach());
  length_ = end;
  return store_.narrow(2, 0, end);
}

Tensor Head::apply(const Tensor& x, const Layout& layout) {
  return tokens_.logits(norm_(layout.cached ? x.slice(1, -1) : x));
}

Batch Head::forward(const Batch& input) {
  if (!PackedBatch::matches(input)) return DecoderLayer::forward(input);
  const PackedBatch packed = PackedBatch::from_batch(input);
  const int64_t count = packed.labels.numel();
  const Tensor all = packed.x.flatten(0, 1);
  const Tensor hidden = norm_(count == all.size(0) ? all : index_select(all, 0, packed.labelled));
  const auto logits = [this](const Tensor& rows) { return tokens_.logits(rows); };
  return {chunked_cross_entropy(hidden, packed.labels, logits, tokens_.parameters(),
                                logit_chunk_rows(config.vocabulary, hidden.device())),
          count};
}

void tie_tables(Model& model, const ModelConfig& config) {
  if (!config.tied) return;
  const auto tie = [&](std::string_view parameter) {
    model.ties.push_back({fmt::format("{}.{}", config.embedding_module(), parameter),
                          fmt::format("{}.{}", head_module, parameter)});
  };
  tie("weight");
  if (!config.lora.embedding_tokens.empty()) tie(lora_rows);
}

void describe(LayerSpec& layer, const ModelConfig& config, std::string prefix,
              int64_t multiplications_per_token) {
  layer.prefix = std::move(prefix);
  layer.cost = static_cast<double>(multiplications_per_token);
  layer.holding = [config](const std::string& name) { return holding_of(config, name); };
  if (config.lora.rank == 0) return;
  layer.build = [build = std::move(layer.build)] {
    std::unique_ptr<nn::Module> module = build();
    for (const nn::NamedTensor& named : module->named_tensors()) {
      named.tensor.requires_grad_(is_lora(named.name));
    }
    return module;
  };
}

int64_t attention_products(const ModelConfig& config) {
  if (config.family == Family::gpt2) return 4 * config.width * config.width;
  return 2 * (config.heads + config.key_value_heads) * config.head_width * config.width;
}

int64_t mlp_products(const ModelConfig& config) {
  return (config.family == Family::gpt2 ? 2 : 3) * config.inner_width * config.width;
}

int64_t head_products(const ModelConfig& config) { return config.vocabulary * (config.width + 16); }

int64_t attention_overhead(const ModelConfig& config, int64_t sequence_length) {
  return (464 + 4 * sequence_length / 3) * config.width;
}

}  // namespace troupe::lm
