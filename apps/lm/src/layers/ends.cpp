#include "layers/ends.hpp"

#include <algorithm>

#include "layers/chunked_loss.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {

EmbeddingLayer::EmbeddingLayer(const ModelConfig& config, Conventions conventions,
                               const EmbeddingSpec& spec)
    : DecoderLayer(config, conventions), spec_(spec) {
  if (spec.positions.empty()) return;
  positions_ = add_parameter(spec.positions + ".weight", {config.positions, config.width},
                             nn::init::normal(config.init_deviation));
}

Tensor EmbeddingLayer::apply(const Tensor& ids, const Layout& layout) {
  const int64_t room = config.positions - layout.cached.value_or(0);
  if (ids.rank() != 2 ||
      (layout.lengths.empty() ? ids.size(1) : std::ranges::max(layout.lengths)) > room) {
    throw ShapeError("the ids {} are not (batch, time) with at most {} positions", ids.shape(),
                     room);
  }
  Tensor x = tokens_.look_up(ids);
  // As in `transformers`, looking up the padding token gives its row no gradient.
  if (config.padding_id >= 0 && x.requires_grad()) {
    x = where(ids.unsqueeze(-1) == config.padding_id, x.detach(), x);
  }
  if (spec_.scale != 1) x = x * spec_.scale;
  if (positions_.defined()) x = x + embedding(layout.positions(ids), positions_);
  return dropout(x, spec_.dropout, is_training());
}

Tensor HeadLayer::apply(const Tensor& x, const Layout& layout) {
  return tokens_.logits(norm_(layout.cached ? x.slice(1, -1) : x));
}

Batch HeadLayer::forward(const Batch& input) {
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

}  // namespace troupe::lm
