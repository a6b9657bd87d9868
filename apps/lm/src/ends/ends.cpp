#include "ends/ends.hpp"

#include <algorithm>
#include <cmath>

#include "ends/chunked_loss.hpp"
#include "layers/experts.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::lm {

EmbeddingLayer::EmbeddingLayer(const ModelConfig& config, Conventions conventions,
                               const EmbeddingSpec& spec, bool starts_tally)
    : DecoderLayer(config, conventions), spec_(spec), starts_tally_(starts_tally) {
  if (const int64_t rank = spec.adapter.rank; rank > 0) {
    // As in PEFT, it is A that starts at zero here.
    down_ = add_parameter(fmt::format("{}.{}", spec.tokens, lora_embedding_a),
                          {rank, config.vocabulary}, nn::init::constant(0));
    up_ = add_parameter(fmt::format("{}.{}", spec.tokens, lora_embedding_b), {config.width, rank},
                        nn::init::normal(1));
    for (const Tensor& factor : {down_, up_}) optim::exclude_from_muon(factor);
  }
  if (spec.positions.empty()) return;
  positions_ = add_parameter(spec.positions + ".weight", {config.positions, config.width},
                             nn::init::normal(config.init_deviation));
  optim::exclude_from_muon(positions_);
}

Tensor EmbeddingLayer::apply(const Tensor& ids, const Layout& layout) {
  const auto longest = [&] {
    return layout.lengths.empty() ? ids.size(1) : std::ranges::max(layout.lengths);
  };
  // A generator has checked its own sequences.
  if (ids.rank() != 2 || (layout.cache == nullptr && longest() > config.positions)) {
    throw ShapeError("the ids {} are not (batch, time) with at most {} positions", ids.shape(),
                     config.positions);
  }
  if (starts_tally_) stash(router_tally, {});
  // As in `transformers`, looking up the padding token gives its row no gradient.
  const auto unless_padding = [&](const Tensor& rows) {
    if (config.padding_id < 0 || !rows.requires_grad()) return rows;
    return where(ids.unsqueeze(-1) == config.padding_id, rows.detach(), rows);
  };
  Tensor x = unless_padding(tokens_.look_up(ids));
  if (down_.defined()) {
    x = x + linear(unless_padding(embedding(ids, down_.transpose())) * spec_.adapter.scale, up_);
  }
  if (spec_.scale != 1) x = x * spec_.scale;
  if (positions_.defined()) x = x + embedding(layout.positions(ids), positions_);
  return dropout(x, spec_.dropout, is_training());
}

HeadLayer::HeadLayer(const ModelConfig& config, Conventions conventions, const HeadSpec& spec)
    : DecoderLayer(config, conventions), spec_(spec) {
  const int64_t rank = spec.adapter.rank;
  if (rank == 0) return;
  const double bound = 1 / std::sqrt(config.width);
  down_ = add_parameter(fmt::format("{}.{}", head_module, lora_a), {rank, config.width},
                        nn::init::uniform(-bound, bound));
  up_ = add_parameter(fmt::format("{}.{}", head_module, lora_b), {config.vocabulary, rank},
                      nn::init::constant(0));
  for (const Tensor& factor : {down_, up_}) optim::exclude_from_muon(factor);
}

Tensor HeadLayer::features(const Tensor& x) {
  Tensor hidden = norm_(x);
  if (!down_.defined()) return hidden;
  const Tensor low = linear(dropout(hidden, config.lora.dropout, is_training()), down_);
  return cat({hidden, low * spec_.adapter.scale}, -1);
}

Tensor HeadLayer::logits(const Tensor& features) const {
  if (!up_.defined()) return tokens_.logits(features);
  const Tensors parts = split(features, {config.width, spec_.adapter.rank}, -1);
  return add_linear(tokens_.logits(parts[0]), parts[1], up_);
}

Tensor HeadLayer::apply(const Tensor& x, const Layout& /*layout*/) { return logits(features(x)); }

// Drawing here spares the link to the driver a whole row of logits for each token.
Batch HeadLayer::forward_cached(const Batch& input, std::any& cache) {
  if (spec_.router_loss > 0) pop(router_tally);
  std::vector<int64_t> rows;
  std::vector<const Draw*> draws;
  const Group& group = cached_layout(input, cache).cache->group();
  for (int64_t end = 0; const Segment& segment : group.segments) {
    end += segment.length;
    if (!segment.draw) continue;
    rows.push_back(end - 1);
    draws.push_back(&*segment.draw);
  }
  std::vector<Value> tokens;
  if (rows.empty()) return tokens;
  const Tensor x = input[0].tensor()[0];
  const Tensor scores =
      logits(features(index_select(x, 0, tensor(rows).to(x.device())))).to_host(DType::f32);
  for (int64_t row = 0; const Draw* draw : draws) {
    const float* first = scores[row++].data<float>();
    tokens.emplace_back(draw_token({first, first + config.vocabulary}, *draw));
  }
  return tokens;
}

Batch HeadLayer::forward(const Batch& input) {
  const Tensor tally = spec_.router_loss > 0 ? pop(router_tally) : Tensor();
  if (!PackedBatch::matches(input)) {
    if (!tally.defined() || !tally.requires_grad()) return DecoderLayer::forward(input);
    throw InputError(
        "the routers' loss is part of packed_loss; train on a PackedBatch, or set_router_loss(0)");
  }
  const PackedBatch packed = PackedBatch::from_batch(input);
  const int64_t count = packed.labels.numel();
  const Tensor all = packed.x.flatten(0, 1);
  const Tensor rows = features(count == all.size(0) ? all : index_select(all, 0, packed.labelled));
  Tensors parameters = tokens_.parameters();
  if (up_.defined()) parameters.push_back(up_);
  // On a GPU twice as many logits fit in bf16, and fewer of them have to be computed twice.
  const bool is_narrow = rows.device().is_cuda() && current_precision() == Precision::bf16;
  const int64_t chunk_rows =
      logit_chunk_rows(config.vocabulary, rows.device()) * (is_narrow ? 2 : 1);
  const LogitsFunction to_logits = std::bind_front(&HeadLayer::logits, this);
  if (packed.gives_log_probabilities) {
    return chunked_log_probabilities(rows, packed.labels, to_logits, parameters, chunk_rows);
  }
  const Tensor loss = chunked_cross_entropy(rows, packed.labels, to_logits, parameters, chunk_rows);
  if (!tally.defined()) return {loss, count};
  // The step divides by the labels, so each microbatch's balance counts as much as its labels do.
  const Tensor balance = load_balancing_loss(tally, spec_.routers * all.size(0)) *
                         (spec_.router_loss * static_cast<double>(count));
  return {loss + balance, count, balance.detach()};
}

}  // namespace troupe::lm
