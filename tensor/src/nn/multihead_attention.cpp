#include "troupe/tensor/multihead_attention.hpp"

#include <cmath>
#include <limits>

#include "ops/operand_types.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::nn {
namespace {

constexpr double unseen = -std::numeric_limits<double>::infinity();

Init xavier_uniform(int64_t out, int64_t in) {
  const double bound = std::sqrt(6 / static_cast<double>(out + in));
  return init::uniform(-bound, bound);
}

/// A linear layer whose bias starts at zero.
class OutputProjection final : public Linear {
 public:
  OutputProjection(int64_t width, bool with_bias) : Linear(width, width, false) {
    if (with_bias) bias = add_parameter("bias", {width}, init::constant(0));
  }
};

/// The sum of a call's masks, as numbers to add to scores of the shape [batch, heads, queries,
/// keys]. Undefined if there are none.
Tensor score_offsets(const MultiheadCall& call, const Shape& scores, bool with_causal,
                     TensorOptions options) {
  const int64_t queries = scores[2];
  const int64_t keys = scores[3];
  Tensor offsets;
  const auto add = [&](const Tensor& mask) {
    if (mask.dtype() != DType::boolean && !is_floating(mask.dtype())) {
      throw TypeError("MultiheadAttention: a mask is {}; give booleans or floating point",
                      mask.dtype());
    }
    const Tensor own = is_floating(mask.dtype()) ? mask.to(options.dtype)
                                                 : where(mask, unseen, zeros({}, options));
    offsets = offsets.defined() ? offsets + own : own;
  };
  if (const Tensor& mask = call.attn_mask; mask.defined()) {
    const Shape of_each{scores[0] * scores[1], queries, keys};
    if (mask.shape() != of_each && mask.shape() != Shape{queries, keys}) {
      throw ShapeError("MultiheadAttention: attn_mask is {}; give {} or {}", mask.shape(),
                       Shape{queries, keys}, of_each);
    }
    add(mask.rank() == 3 ? mask.reshape(scores) : mask);
  }
  if (const Tensor& mask = call.key_padding_mask; mask.defined()) {
    if (mask.shape() != Shape{scores[0], keys}) {
      throw ShapeError(
          "MultiheadAttention: key_padding_mask is {}; give (batch, keys), which is {}",
          mask.shape(), Shape{scores[0], keys});
    }
    add(mask.unsqueeze(1).unsqueeze(1));
  }
  if (with_causal)
    add(triu(ones({queries, keys}, {DType::boolean, options.device}), keys - queries + 1));
  return offsets;
}

Tensor attention_weights(const Tensor& query, const Tensor& key, const Tensor& offsets) {
  const double scale = 1 / std::sqrt(static_cast<double>(query.size(3)));
  const Tensor scores = matmul(query, key.transpose()).to(compute_type(query.dtype())) * scale;
  if (!offsets.defined()) return softmax(scores);
  const Tensor blind = all(offsets == unseen, -1, true);
  return where(blind, 0, softmax(scores + where(blind, 0, offsets)));
}

}  // namespace

MultiheadAttention::MultiheadAttention(int64_t embed_dim, int64_t num_heads,
                                       const MultiheadOptions& options)
    : width_(embed_dim), heads_(num_heads), options_(options) {
  if (width_ < 1 || heads_ < 1 || width_ % heads_ != 0) {
    throw InputError(
        "MultiheadAttention: {} heads cannot share {} features; make embed_dim a positive multiple "
        "of num_heads",
        heads_, width_);
  }
  if (options.kdim < 0 || options.vdim < 0) {
    throw InputError(
        "MultiheadAttention: kdim is {} and vdim {}; use positive sizes, or 0 for embed_dim",
        options.kdim, options.vdim);
  }
  if (std::isnan(options.dropout) || options.dropout < 0 || options.dropout > 1) {
    throw InputError("MultiheadAttention: the dropout is {}; use a probability from 0 to 1",
                     options.dropout);
  }
  if (options.kdim == 0) options_.kdim = width_;
  if (options.vdim == 0) options_.vdim = width_;

  const auto matrix = [&](const char* name, int64_t out, int64_t in) {
    return add_parameter(name, {out, in}, xavier_uniform(out, in));
  };
  if (options_.kdim == width_ && options_.vdim == width_) {
    in_proj_weight = matrix("in_proj_weight", 3 * width_, width_);
  } else {
    q_proj_weight = matrix("q_proj_weight", width_, width_);
    k_proj_weight = matrix("k_proj_weight", width_, options_.kdim);
    v_proj_weight = matrix("v_proj_weight", width_, options_.vdim);
  }
  if (options.bias) in_proj_bias = add_parameter("in_proj_bias", {3 * width_}, init::constant(0));
  if (options.add_bias_kv) {
    const Init start = init::normal(1 / std::sqrt(static_cast<double>(width_)));
    bias_k = add_parameter("bias_k", {1, 1, width_}, start);
    bias_v = add_parameter("bias_v", {1, 1, width_}, start);
  }
  out_proj = &add_module<OutputProjection>("out_proj", width_, options.bias);
}

void MultiheadAttention::check_inputs(const Tensor& query, const Tensor& key,
                                      const Tensor& value) const {
  const int batch = options_.batch_first ? 0 : 1;
  if (query.rank() == 3 && key.rank() == 3 && value.rank() == 3 &&
      query.size(batch) == key.size(batch) &&
      key.shape().slice(0, 2) == value.shape().slice(0, 2) && query.size(2) == width_ &&
      key.size(2) == options_.kdim && value.size(2) == options_.vdim) {
    return;
  }
  throw ShapeError(
      "MultiheadAttention: query {}, key {} and value {} do not fit; give ({}, features), with {}, "
      "{} and {} features",
      query.shape(), key.shape(), value.shape(), batch == 0 ? "batch, time" : "time, batch", width_,
      options_.kdim, options_.vdim);
}

Tensors MultiheadAttention::heads_of(const Tensor& query, const Tensor& key,
                                     const Tensor& value) const {
  Tensors parts{query, key, value};
  if (query.is(key) && key.is(value)) {
    parts = chunk(linear(query, in_proj_weight, in_proj_bias), 3, 2);
  } else {
    const Tensors weights = in_proj_weight.defined()
                                ? chunk(in_proj_weight, 3)
                                : Tensors{q_proj_weight, k_proj_weight, v_proj_weight};
    const Tensors biases = in_proj_bias.defined() ? chunk(in_proj_bias, 3) : Tensors(3);
    for (size_t i = 0; i < 3; ++i) parts[i] = linear(parts[i], weights[i], biases[i]);
  }

  for (size_t i = 0; i < 3; ++i) {
    Tensor x = options_.batch_first ? parts[i] : parts[i].transpose(0, 1);
    if (i > 0 && options_.add_bias_kv) {
      x = cat({x, (i == 1 ? bias_k : bias_v).to(x.dtype()).expand({x.size(0), 1, width_})}, 1);
    }
    if (i > 0 && options_.add_zero_attn) x = pad(x, {0, 0, 0, 1});
    parts[i] = x.reshape({x.size(0), x.size(1), heads_, width_ / heads_}).transpose(1, 2);
  }
  return parts;
}

MultiheadAttention::Result MultiheadAttention::operator()(const Tensor& query, const Tensor& key,
                                                          const Tensor& value,
                                                          const MultiheadCall& call) const {
  note_read();
  check_inputs(query, key, value);
  const Tensors heads = heads_of(query, key, value);
  const Tensor& q = heads[0];
  const int64_t keys = key.size(options_.batch_first ? 1 : 0);
  if (call.is_causal && q.size(2) > keys) {
    throw ShapeError(
        "MultiheadAttention: {} causal queries have only {} keys; give an attn_mask instead",
        q.size(2), keys);
  }

  // Every query sees the appended keys, so with those a causal order has to be a mask.
  const int64_t appended = heads[1].size(2) - keys;
  const bool masks_future = call.is_causal && (call.need_weights || appended > 0);
  Tensor offsets = score_offsets(call, {q.size(0), heads_, q.size(2), keys}, masks_future,
                                 {compute_type(q.dtype()), q.device()});
  if (offsets.defined() && appended > 0) offsets = pad(offsets, {0, appended});

  const double drop = is_training() ? options_.dropout : 0;
  Tensor mixed;
  Tensor weights;
  if (call.need_weights) {
    weights = dropout(attention_weights(q, heads[1], offsets), drop).to(q.dtype());
    mixed = matmul(weights, heads[2]);
    if (call.average_attn_weights) weights = mean(weights, 1);
  } else {
    mixed =
        attention(q, heads[1], heads[2],
                  {.causal = call.is_causal && !masks_future, .dropout = drop, .mask = offsets});
  }
  const Dims order = options_.batch_first ? Dims{0, 2, 1, 3} : Dims{2, 0, 1, 3};
  return {(*out_proj)(mixed.permute(order).flatten(2)), weights};
}

}  // namespace troupe::nn
