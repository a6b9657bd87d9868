// Attention over all heads at once, a block of queries at a time: cuBLASLt makes the products, and
// the kernels here turn scores into weights. Only a block's scores exist at once, and a causal
// block skips the keys after its last query. Backward recomputes the weights from the saved
// normalizers, and the dropout mask from the draw.

#include "blas.hpp"
#include "kernels/kernels.hpp"
#include "kernels/random.cuh"
#include "kernels/softmax.cuh"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/formulas.hpp"

namespace troupe::gpu {
namespace {

/// The queries [first, first + rows) of every head, and the keys [0, width) that any of them sees.
struct QueryBlock {
  int64_t heads, queries, keys;
  int64_t first, rows, width;
  bool causal;
  float dropout;
  Draw draw;

  /// Rows start at multiples of 16 bytes, as cuBLASLt's fastest kernels need.
  constexpr int64_t pitch() const { return ceil_div(width, 8) * 8; }

  /// The position in [heads, queries] of a row of [heads, rows].
  __device__ int64_t query_of(int64_t row) const {
    return row / rows * queries + first + row % rows;
  }

  __device__ int64_t keys_seen(int64_t row) const {
    return causal ? keys - queries + first + row % rows + 1 : keys;
  }

  /// What dropout multiplies a pack of weights by.
  __device__ Pack<float> mask(int64_t row, int64_t column) const {
    if (dropout == 0) return {1, 1, 1, 1};
    Pack<float> factors = draw.uniform(query_of(row) * keys + column);
    for (float& factor : factors) factor = formulas::Dropout::value(1.F, factor, dropout);
    return factors;
  }
};

/// Hides the keys before each query's window.
__global__ void attention_window_kernel(QueryBlock block, int64_t window, Span<float> scores) {
  each_row(block.heads * block.rows, [&](int64_t row) {
    each_pack(block.keys_seen(row) - window, [&](int64_t j, int64_t left) {
      store(scores, {row * block.pitch() + j, left},
            Pack<float>{-INFINITY, -INFINITY, -INFINITY, -INFINITY});
    });
  });
}

template <class T>
__global__ void attention_weights_kernel(QueryBlock block, Span<const float> scores,
                                         Span<T> weights, Span<float> normalizers) {
  each_row(block.heads * block.rows, [&](int64_t row) {
    const int64_t first = row * block.pitch();
    const int64_t seen = block.keys_seen(row);
    const Normalizer by = team_normalizer(scores, first, seen);
    each_pack(block.width, [&](int64_t j, int64_t left) {
      Pack<float> x = load(scores, {first + j, seen - j});
      const Pack<float> mask = block.mask(row, j);
      for (int k = 0; k < pack_size; ++k)
        x[k] = j + k < seen ? softmax_weight(x[k], by) * mask[k] : 0;
      store(weights, {first + j, left}, x);
    });
    if (leads_team()) store_normalizer(normalizers, block.query_of(row), by);
  });
}

template <class T>
__global__ void attention_grad_scores_kernel(QueryBlock block, Span<const float> normalizers,
                                             Span<const float> scores,
                                             Span<const float> grad_weights, Span<T> weights,
                                             Span<T> grad_scores) {
  each_row(block.heads * block.rows, [&](int64_t row) {
    const int64_t first = row * block.pitch();
    const int64_t seen = block.keys_seen(row);
    const Normalizer by = load_normalizer(normalizers, block.query_of(row));
    // The weighted mean is computed from the very gradients that it is then subtracted from, so a
    // lone weight of 1 gives a gradient of exactly 0.
    float mean = 0;
    each_pack(seen, [&](int64_t j, int64_t left) {
      const Pack<float> x = load(scores, {first + j, left});
      const Pack<float> g = load(grad_weights, {first + j, left});
      const Pack<float> mask = block.mask(row, j);
      for (int k = 0; k < pack_size; ++k) {
        if (k < left) mean += softmax_weight(x[k], by) * (g[k] * mask[k]);
      }
    });
    mean = team_sum(mean);

    each_pack(block.width, [&](int64_t j, int64_t left) {
      Pack<float> x = load(scores, {first + j, seen - j});
      Pack<float> g = load(grad_weights, {first + j, seen - j});
      const Pack<float> mask = block.mask(row, j);
      for (int k = 0; k < pack_size; ++k) {
        const float weight = softmax_weight(x[k], by);
        x[k] = j + k < seen ? weight * mask[k] : 0;
        g[k] = j + k < seen ? weight * (g[k] * mask[k] - mean) : 0;
      }
      store(weights, {first + j, left}, x);
      store(grad_scores, {first + j, left}, g);
    });
  });
}

/// [batch, heads, time, features] as contiguous [batch * heads, time, features], so that one
/// product covers every head. Heads that a group shares are repeated. Beside the scores, such
/// copies are small.
Tensor stacked_heads(const Tensor& x, int64_t heads) {
  const Tensor repeated = x.detach().unsqueeze(2).expand({-1, -1, heads / x.size(1), -1, -1});
  return repeated.contiguous().flatten(0, 2);
}

/// The reverse of `stacked_heads`, which sums the repeated heads.
void unstack_heads(const Tensor& out, Tensor stacked) {
  const int64_t heads = out.size(0) * out.size(1);
  if (const int64_t repeats = stacked.size(0) / heads; repeats > 1) {
    const Tensor sums = empty({heads, out.numel() / heads}, stacked.options());
    reduce(Reduction::sum, sums, stacked.view({heads, repeats, -1}));
    stacked = sums;
  }
  convert(out, stacked.view(out.shape()));
}

class StackedAttention {
 public:
  explicit StackedAttention(const AttentionArgs& args)
      : args_(args),
        query_(stacked_heads(args.inputs.query, args.inputs.query.size(1))),
        key_(stacked_heads(args.inputs.key, args.inputs.query.size(1))),
        value_(stacked_heads(args.inputs.value, args.inputs.query.size(1))) {
    constexpr int64_t most_scores = 1 << 26;
    const int64_t affordable = most_scores / (key_.size(0) * key_.size(1)) / 16 * 16;
    block_rows_ = std::clamp<int64_t>(affordable, 16, 256);
  }

  template <class T>
  void forward() const {
    const Tensor out = empty(args_.out.shape(), args_.out.options()).flatten(0, 1);
    for (int64_t first = 0; first < query_.size(1); first += block_rows_) {
      Work work(out.device());
      const QueryBlock block = block_at(work, first);
      const Tensor scores = scores_of(block);
      const Tensor weights = reused(block, scores);
      start(work, "attention", attention_weights_kernel<T>,
            teams_for(block.heads * block.rows, block.width), block, work.reads<float>(scores),
            work.writes<T>(weights), work.writes<float>(args_.normalizers));
      gemm(of_queries(block, out), weights, of_keys(block, value_), false);
    }
    unstack_heads(args_.out, out);
  }

  // Starts from the last block, which sees every key, and so can overwrite the gradients of the
  // keys and values.
  template <class T>
  void backward(const Tensor& grad, const AttentionInputs& grad_inputs) const {
    const Tensor grad_query = empty_like(query_);
    const Tensor grad_key = empty(key_.shape(), {DType::f32, grad.device()});
    const Tensor grad_value = empty(value_.shape(), grad_key.options());
    const int64_t last = (query_.size(1) - 1) / block_rows_ * block_rows_;
    for (int64_t first = last; first >= 0; first -= block_rows_) {
      Work work(grad.device());
      const QueryBlock block = block_at(work, first);
      const Tensor scores = scores_of(block);
      const Tensor grad_weights = pairs(block, grad, value_, 1);
      const Tensor weights = reused(block, scores);
      const Tensor grad_scores = reused(block, grad_weights);
      start(work, "attention", attention_grad_scores_kernel<T>,
            teams_for(block.heads * block.rows, block.width), block,
            work.reads<float>(args_.normalizers), work.reads<float>(scores),
            work.reads<float>(grad_weights), work.writes<T>(weights), work.writes<T>(grad_scores));

      const bool accumulate = first != last;
      gemm(of_keys(block, grad_value), weights.transpose(), of_queries(block, grad), accumulate);
      gemm(of_keys(block, grad_key), grad_scores.transpose(), of_queries(block, query_), accumulate,
           args_.scale);
      gemm(of_queries(block, grad_query), grad_scores, of_keys(block, key_), false, args_.scale);
    }
    unstack_heads(grad_inputs.query, grad_query);
    unstack_heads(grad_inputs.key, grad_key);
    unstack_heads(grad_inputs.value, grad_value);
  }

 private:
  QueryBlock block_at(Work& work, int64_t first) const {
    const int64_t queries = query_.size(1);
    const int64_t keys = key_.size(1);
    const int64_t rows = std::min(block_rows_, queries - first);
    return {.heads = query_.size(0),
            .queries = queries,
            .keys = keys,
            .first = first,
            .rows = rows,
            .width = args_.causal ? keys - queries + first + rows : keys,
            .causal = args_.causal,
            .dropout = static_cast<float>(args_.dropout),
            .draw = {work.reads<uint64_t>(args_.draw.key), args_.draw.call}};
  }

  static Tensor of_queries(const QueryBlock& block, const Tensor& x) {
    return x.narrow(1, block.first, block.rows);
  }
  static Tensor of_keys(const QueryBlock& block, const Tensor& x) {
    return x.narrow(1, 0, block.width);
  }

  Tensor table(const QueryBlock& block, DType dtype) const {
    const Shape padded{block.heads, block.rows, block.pitch()};
    return empty(padded, {dtype, query_.device()}).narrow(2, 0, block.width);
  }

  /// f32 [heads, rows, width]: the dot products of the block's rows of `a` with those of `b`.
  Tensor pairs(const QueryBlock& block, const Tensor& a, const Tensor& b, double scale) const {
    const Tensor products = table(block, DType::f32);
    gemm(products, of_queries(block, a), of_keys(block, b).transpose(), false, scale);
    return products;
  }

  Tensor scores_of(const QueryBlock& block) const {
    const Tensor scores = pairs(block, query_, key_, args_.scale);
    if (args_.window == 0) return scores;
    Work work(scores.device());
    start(work, "attention", attention_window_kernel,
          teams_for(block.heads * block.rows, block.width), block, args_.window,
          work.writes<float>(scores));
    return scores;
  }

  /// Memory for a kernel's results, in the inputs' type. In f32 the results overwrite `products`,
  /// from which they are made.
  Tensor reused(const QueryBlock& block, const Tensor& products) const {
    return query_.dtype() == DType::f32 ? products : table(block, query_.dtype());
  }

  const AttentionArgs& args_;
  Tensor query_, key_, value_;
  int64_t block_rows_;
};

}  // namespace

void attention(const AttentionArgs& args) {
  with_fused_type(args.out.dtype(), [&]<class T>(T) { StackedAttention(args).forward<T>(); });
}

void attention_backward(const AttentionArgs& args, const Tensor& grad,
                        const AttentionInputs& grad_inputs) {
  with_fused_type(grad.dtype(), [&]<class T>(T) {
    StackedAttention(args).backward<T>(stacked_heads(grad, grad.size(1)), grad_inputs);
  });
}

}  // namespace troupe::gpu
