#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

struct AttentionOptions {
  /// A query sees no later key. With fewer queries than keys, the queries are the last positions.
  bool causal = false;
  /// The probability of dropping each attention weight. Pass 0 when evaluating. Outside [0, 1] it
  /// is an `InputError`.
  double dropout = 0;
  /// By default 1 / sqrt(features).
  std::optional<double> scale;
  /// Broadcasts to [batch, heads, queries, keys]: booleans that are true where a query may look,
  /// or numbers to add to the scores. A query that may look nowhere gives zeros.
  Tensor mask;
  /// The lengths of packed sequences, which lie end to end in time in a batch of one. A query sees
  /// only the keys of its own sequence, and no work is spent on other sequences. Lengths cannot be
  /// combined with a mask.
  std::vector<int64_t> lengths;
  /// A causal query sees only this many keys, its own the last; 0 for all.
  int64_t window = 0;
};

/// softmax(scale * query key^T) value, each [batch, heads, time, features]. In f32 or bf16 without
/// a mask, memory grows with the sequence length and not with its square.
///
/// The key and the value may have fewer heads than the query, by a whole factor g. Query head h
/// then uses their head h / g: grouped-query attention.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const AttentionOptions& options = {});

}  // namespace troupe
