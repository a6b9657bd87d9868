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
  if (layout.cache != nullptr) {
    const Tensor mixed =
        paged_attention(query[0], key[0], value[0], layout.cache->pages(*this, key[0]),
                        layout.cache->sequences(), {spec_.scale, spec_.window});
    return mixed.view({1, mixed.size(0), -1});
  }
  const Tensor mixed = attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2),
                                 {.causal = true,
                                  .dropout = is_training() ? config.attention_dropout : 0,
                                  .scale = spec_.scale,
                                  .lengths = layout.lengths,
                                  .window = spec_.window});
  return mixed.transpose(1, 2).flatten(2);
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
