#include "troupe/tensor/attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include <fmt/ranges.h>

#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;
using autograd::Saved;

void check_lengths(const Tensor& q, const Tensor& k, const AttentionOptions& options) {
  const std::vector<int64_t>& lengths = options.lengths;
  if (options.mask.defined()) throw InputError("attention: give lengths or a mask, not both");
  const auto fits = [&](int64_t length) { return length > 0 && length <= q.size(2); };
  if (q.size(0) != 1 || k.size(2) != q.size(2) || !std::ranges::all_of(lengths, fits) ||
      std::reduce(lengths.begin(), lengths.end()) != q.size(2)) {
    throw ShapeError(
        "attention: query {} and key {} are not one row of sequences of the lengths {}", q.shape(),
        k.shape(), fmt::join(lengths, ", "));
  }
}

void check(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  if (q.rank() != 4 || k.rank() != 4 || v.rank() != 4 || q.size(0) != k.size(0) ||
      q.size(3) != k.size(3) || k.shape().slice(0, 3) != v.shape().slice(0, 3)) {
    throw ShapeError(
        "attention: query {}, key {} and value {} do not fit as (batch, heads, time, "
        "features)",
        q.shape(), k.shape(), v.shape());
  }
  if (q.size(1) != k.size(1) && (k.size(1) == 0 || q.size(1) == 0 || q.size(1) % k.size(1) != 0)) {
    throw ShapeError(
        "attention: query {} and key {} do not fit, since {} heads cannot share {} evenly",
        q.shape(), k.shape(), q.size(1), k.size(1));
  }
  if (options.causal && q.size(2) > k.size(2)) {
    throw ShapeError("attention: {} causal queries need as many keys, not {}", q.size(2),
                     k.size(2));
  }
  if (std::isnan(options.dropout) || options.dropout < 0 || options.dropout > 1) {
    throw InputError("attention: the dropout {} is not between 0 and 1", options.dropout);
  }
  if (options.window < 0 || (options.window > 0 && !options.causal)) {
    throw InputError("attention: the window {} must be positive, and needs causal", options.window);
  }
  if (!options.lengths.empty()) check_lengths(q, k, options);
  expect_floating("attention", q);
}

/// Neighbouring sequences of one length, which a kernel takes as a batch.
struct SequenceRun {
  int64_t start = 0;
  int64_t count = 0;  ///< 0 stands for the whole of a batch that is not packed.
  int64_t length = 0;

  /// A view [count, heads, length, features] of `x` [1, heads, time, features].
  Tensor of(const Tensor& x) const {
    if (count == 0) return x;
    const Tensor part = x[0].narrow(1, start, count * length);
    return part.view({x.size(1), count, length, x.size(3)}).transpose(0, 1);
  }
  AttentionInputs of(const AttentionInputs& x) const {
    return {of(x.query), of(x.key), of(x.value)};
  }
};

std::vector<SequenceRun> sequence_runs(const std::vector<int64_t>& lengths) {
  if (lengths.empty()) return {{}};
  std::vector<SequenceRun> runs;
  for (int64_t start = 0; const int64_t length : lengths) {
    if (runs.empty() || runs.back().length != length) runs.push_back({start, 0, length});
    ++runs.back().count;
    start += length;
  }
  return runs;
}

/// `x` with each head repeated for the query heads that share it.
Tensor with_heads(const Tensor& x, int64_t heads) {
  if (x.size(1) == heads) return x;
  return x.unsqueeze(2).expand({-1, -1, heads / x.size(1), -1, -1}).flatten(1, 2);
}

Tensor composed(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                double scale) {
  constexpr double hidden = -std::numeric_limits<double>::infinity();
  const DType wide = compute_type(q.dtype());
  const UsePrecision exact(Precision::fp32);
  Tensor scores = matmul(q.to(wide), with_heads(k.to(wide), q.size(1)).transpose()) * scale;
  if (options.causal) {
    const Tensor all_pairs = ones({q.size(2), k.size(2)}, {DType::boolean, q.device()});
    const int64_t own_key = k.size(2) - q.size(2);
    scores = where(tril(all_pairs, own_key), scores, hidden);
    if (options.window > 0)
      scores = where(tril(all_pairs, own_key - options.window), hidden, scores);
  }

  Tensor weights;
  if (options.mask.defined()) {
    const Tensor mask = options.mask.expand(scores.shape());
    scores = mask.dtype() == DType::boolean ? where(mask, scores, hidden) : scores + mask.to(wide);
    const Tensor blind = all(scores == hidden, -1, true);
    weights = where(blind, 0, softmax(where(blind, 0, scores)));
  } else {
    weights = softmax(scores);
  }
  return matmul(dropout(weights, options.dropout), with_heads(v.to(wide), q.size(1))).to(q.dtype());
}

Tensor composed_by_sequence(const AttentionInputs& inputs, const AttentionOptions& options,
                            double scale) {
  Tensors parts;
  for (const SequenceRun& run : sequence_runs(options.lengths)) {
    const auto [q, k, v] = run.of(inputs);
    parts.push_back(composed(q, k, v, options, scale).transpose(0, 1).flatten(1, 2));
  }
  return cat(parts, 1).unsqueeze(0);
}

/// Uninitialized, with time outside heads in memory, so that merging the heads needs no copy.
Tensor empty_heads(const Shape& shape, TensorOptions options) {
  return empty({shape[0], shape[2], shape[1], shape[3]}, options).transpose(1, 2);
}

/// `x` with the layout that the kernel takes: contiguous features, in rows that do not overlap.
Tensor packed(const Tensor& x) {
  return x.stride(3) == 1 && x.stride(2) >= x.size(3) ? x.detach() : x.detach().clone();
}

AttentionInputs empty_heads_like(const Tensor& query, const Tensor& key, const Tensor& value) {
  return {empty_heads(query.shape(), query.options()), empty_heads(key.shape(), query.options()),
          empty_heads(value.shape(), query.options())};
}

/// Undefined if the device has no such kernel for these inputs.
Tensor flash_attention(const AttentionInputs& given, const AttentionInputs& inputs,
                       const AttentionOptions& options, double scale, const Tensor& out) {
  TransformerKernels* kernels = backend(out.device()).transformer_kernels(out.dtype());
  if (kernels == nullptr || options.dropout > 0) return {};
  // Sequences of one length are a plain batch.
  const std::vector<SequenceRun> runs = sequence_runs(options.lengths);
  const SequenceRun whole = runs.size() == 1 ? runs[0] : SequenceRun{};
  FlashAttentionArgs args{.inputs = whole.of(inputs),
                          .lengths = runs.size() == 1 ? std::vector<int64_t>() : options.lengths,
                          .causal = options.causal,
                          .window = options.window,
                          .scale = scale,
                          .out = whole.of(out.detach())};
  if (!kernels->has_flash_attention(args)) return {};
  args.statistics = empty({args.out.size(0), args.out.size(1), args.out.size(2), 1}, out.device());
  kernels->flash_attention(args);

  const auto backward = [kernels, args, whole, q = Saved(inputs.query), k = Saved(inputs.key),
                         v = Saved(inputs.value),
                         result = Saved(args.out)](const Tensor& grad, Needs) -> Gradients {
    FlashAttentionArgs checked = args;
    checked.out = *result;
    const AttentionInputs grads = empty_heads_like(*q, *k, *v);
    kernels->flash_attention_backward(checked, whole.of(packed(grad)), whole.of(grads));
    return {grads.query, grads.key, grads.value};
  };
  return autograd::record("attention", {given.query, given.key, given.value}, out, backward);
}

}  // namespace

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const AttentionOptions& options) {
  check(query, key, value, options);
  const DType type = product_type("attention", {query, key, value});
  if (query.dtype() != type || key.dtype() != type || value.dtype() != type) {
    return attention(query.to(type), key.to(type), value.to(type), options);
  }
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))));
  FusedKernels* fused = backend(query.device()).fused(query.dtype());
  if (fused == nullptr || options.mask.defined() || query.numel() == 0 || value.numel() == 0) {
    return options.lengths.empty() ? composed(query, key, value, options, scale)
                                   : composed_by_sequence({query, key, value}, options, scale);
  }

  Shape shape = query.shape();
  shape.back() = value.size(3);
  const AttentionInputs inputs{packed(query), packed(key), packed(value)};
  const Tensor out = empty_heads(shape, query.options());
  if (Tensor flash = flash_attention({query, key, value}, inputs, options, scale, out);
      flash.defined()) {
    return flash;
  }
  std::vector<std::pair<SequenceRun, AttentionArgs>> calls;
  for (const SequenceRun& run : sequence_runs(options.lengths)) {
    const Tensor part = run.of(out);
    AttentionArgs args{
        .inputs = run.of(inputs),
        .out = part,
        .normalizers = empty({part.size(0), part.size(1), part.size(2), 2},
                             {compute_type(type), query.device()}),
        .causal = options.causal,
        .window = options.window < run.of(inputs.key).size(2) ? options.window : 0,
        .scale = scale,
        .dropout = options.dropout,
        .draw = options.dropout > 0 ? next_draw(query.device()) : RandomDraw{},
    };
    fused->attention(args);
    args.out = Tensor();
    calls.emplace_back(run, args);
  }

  const auto backward = [fused, calls, q = Saved(inputs.query), k = Saved(inputs.key),
                         v = Saved(inputs.value)](const Tensor& grad, Needs) -> Gradients {
    const AttentionInputs grads = empty_heads_like(*q, *k, *v);
    const Tensor grad_out = packed(grad);
    for (const auto& [run, args] : calls) {
      fused->attention_backward(args, run.of(grad_out), run.of(grads));
    }
    return {grads.query, grads.key, grads.value};
  };
  return autograd::record("attention", {query, key, value}, out, backward);
}

}  // namespace troupe
