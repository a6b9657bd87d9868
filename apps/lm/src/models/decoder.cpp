#include "models/decoder.hpp"

#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {

Batch DecoderLayer::forward(const Batch& input) {
  if (input.is_atomic()) return apply(input.tensor(), std::nullopt);
  return {apply(input[0].tensor(), input[1].integer()), input[1]};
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

Tensor DecoderLayer::add_table(const char* name, int64_t rows) {
  return add_parameter(name, {rows, config.width}, nn::init::normal(config.init_deviation));
}

void DecoderLayer::check_ids(const Tensor& ids, Position position) const {
  const int64_t first = position.value_or(0);
  if (ids.rank() != 2 || first + ids.size(1) > config.positions) {
    throw ShapeError("the ids {} are not (batch, time) with at most {} positions", ids.shape(),
                     config.positions - first);
  }
}

Tensor SelfAttention::attend(const Tensor& query, const Tensor& key, const Tensor& value,
                             Position position, std::optional<double> scale) {
  const auto seen = [&](Cache& cache, const Tensor& x) {
    return position ? cache.extend(x.transpose(1, 2), *position) : x.transpose(1, 2);
  };
  const Tensor mixed = attention(
      query.transpose(1, 2), seen(keys_, key), seen(values_, value),
      {.causal = true, .dropout = is_training() ? config.attention_dropout : 0, .scale = scale});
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

Tensor Head::apply(const Tensor& x, Position position) {
  return linear(norm_(position ? x.slice(1, -1) : x), tokens_);
}

void describe(LayerSpec& layer, const ModelConfig& config, std::string prefix,
              int64_t multiplications_per_token) {
  layer.prefix = std::move(prefix);
  layer.cost = static_cast<double>(multiplications_per_token);
  if (config.lora.rank == 0) return;
  layer.build = [build = std::move(layer.build)] {
    std::unique_ptr<nn::Module> module = build();
    for (const nn::NamedTensor& named : module->named_tensors()) {
      named.tensor.requires_grad_(is_lora(named.name));
    }
    return module;
  };
}

int64_t attention_overhead(const ModelConfig& config, int64_t sequence_length) {
  return (464 + 4 * sequence_length / 3) * config.width;
}

}  // namespace troupe::lm
