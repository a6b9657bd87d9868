#include "layers/block.hpp"

#include "troupe/tensor/ops.hpp"

namespace troupe::lm {

Tensor AttentionLayer::apply(const Tensor& x, const Layout& layout) {
  const Tensors heads = project_heads(norm_before_(x));
  Tensor query = query_norm_(heads[0]);
  Tensor key = key_norm_(heads[1]);
  if (frequencies_) {
    const Rotation rotation(*frequencies_, layout, x);
    query = rotation.apply(query);
    key = rotation.apply(key);
  }
  Tensor mixed = attend(query, key, heads[2], layout);
  if (spec_.gated) mixed = mixed * sigmoid(heads[3]).flatten(2);
  const Tensor term = dropout(norm_after_(output_(mixed)), dropout_, is_training());
  return parallel_ ? cat({x, term.to(x.dtype())}, -1) : x + term;
}

Tensors AttentionLayer::project_heads(const Tensor& x) {
  Tensors heads = project_each(inputs_, x);
  for (Tensor& part : heads) part = part.view({x.size(0), x.size(1), -1, spec_.head_width});
  if (spec_.gated) {
    const Tensors pair = unbind(heads[0].view({x.size(0), x.size(1), spec_.heads, 2, -1}), 3);
    return {pair[0], heads[1], heads[2], pair[1]};
  }
  if (heads.size() == 3) return heads;
  if (spec_.interleaved) {
    return unbind(heads[0].view({x.size(0), x.size(1), spec_.heads, 3, -1}), 3);
  }
  return split(heads[0], {spec_.heads, spec_.key_value_heads, spec_.key_value_heads}, 2);
}

Tensor AttentionLayer::attend(const Tensor& query, const Tensor& key, const Tensor& value,
                              const Layout& layout) {
  const auto seen = [&](Cache& cache, const Tensor& x) {
    return layout.cached ? cache.extend(x.transpose(1, 2), *layout.cached) : x.transpose(1, 2);
  };
  const Tensor mixed = attention(query.transpose(1, 2), seen(keys_, key), seen(values_, value),
                                 {.causal = true,
                                  .dropout = is_training() ? config.attention_dropout : 0,
                                  .scale = spec_.scale,
                                  .lengths = layout.lengths,
                                  .window = spec_.window});
  return mixed.transpose(1, 2).flatten(2);
}

Tensor AttentionLayer::Cache::extend(const Tensor& x, int64_t position) {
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

Tensor MlpLayer::apply(const Tensor& x, const Layout& /*layout*/) {
  if (!parallel_) return x + term(x);
  const Tensors halves = chunk(x, 2, -1);
  return term(halves[0]) + halves[1] + halves[0];
}

Tensor MlpLayer::term(const Tensor& x) {
  const Tensor mixed =
      activate_inner(activate_, project_each(inputs_, norm_before_(x)), spec_.gated);
  return dropout(norm_after_(output_(mixed)), dropout_, is_training());
}

}  // namespace troupe::lm
