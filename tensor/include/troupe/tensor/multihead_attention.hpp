#pragma once

#include <cstdint>

#include "troupe/tensor/module.hpp"

namespace troupe::nn {

class Linear;

struct MultiheadOptions {
  double dropout = 0;  ///< In training, on the attention weights.
  bool bias = true;
  bool add_bias_kv = false;    ///< Appends a learned key and value to each sequence.
  bool add_zero_attn = false;  ///< Appends a key and a value of zeros.
  int64_t kdim = 0;            ///< The keys' features; 0 for as many as the queries have.
  int64_t vdim = 0;            ///< Likewise for the values.
  /// Whether sequences are [batch, time, features], and not [time, batch, features]. A pipeline
  /// divides the first dimension into microbatches, so its layers need this.
  bool batch_first = false;
};

/// A mask holds numbers to add to the scores, or booleans that are true where a query may *not*
/// look. That is PyTorch's rule for this module, and the opposite of `attention`'s.
struct MultiheadCall {
  Tensor key_padding_mask;    ///< [batch, keys]
  bool need_weights = false;  ///< They take memory for every pair of a query and a key.
  Tensor attn_mask;           ///< [queries, keys], or [batch * heads, queries, keys]
  bool average_attn_weights = true;
  /// As `AttentionOptions::causal`. It needs no `attn_mask`, and is faster than one.
  bool is_causal = false;
};

/// With PyTorch's parameter names, shapes and initial distributions. A query that may look nowhere
/// has weights of zero.
///
///     Tensor y = attention(x, x, x, {.is_causal = true}).output;
class MultiheadAttention : public Module {
 public:
  struct Result {
    Tensor output;
    /// If needed: [batch, queries, keys], or [batch, heads, queries, keys] unless averaged.
    Tensor weights;
  };

  MultiheadAttention(int64_t embed_dim, int64_t num_heads, const MultiheadOptions& options = {});
  Result operator()(const Tensor& query, const Tensor& key, const Tensor& value,
                    const MultiheadCall& call = {}) const;

  /// [3 * embed_dim, embed_dim]. If `kdim` or `vdim` differs, the next three take its place.
  Tensor in_proj_weight;
  Tensor q_proj_weight, k_proj_weight, v_proj_weight;
  Tensor in_proj_bias;
  Tensor bias_k, bias_v;
  Linear* out_proj = nullptr;

 private:
  void check_inputs(const Tensor& query, const Tensor& key, const Tensor& value) const;
  /// The queries, keys and values, each [batch, heads, time, features].
  Tensors heads_of(const Tensor& query, const Tensor& key, const Tensor& value) const;

  int64_t width_;
  int64_t heads_;
  MultiheadOptions options_;
};

}  // namespace troupe::nn
