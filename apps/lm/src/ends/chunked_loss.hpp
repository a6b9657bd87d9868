#pragma once

#include <cstdint>
#include <functional>

#include "troupe/tensor/tensor.hpp"

namespace troupe::lm {

/// Maps [rows, width] to [rows, classes]. It must draw no random numbers, and must stay valid until
/// the backward pass has run.
using LogitsFunction = std::function<Tensor(const Tensor& hidden)>;

/// The summed cross-entropy of `logits(hidden)` against `labels`, for which at most `chunk_rows`
/// rows of logits are made at a time. `parameters` are the leaves that `logits` reads.
Tensor chunked_cross_entropy(const Tensor& hidden, const Tensor& labels,
                             const LogitsFunction& logits, const Tensors& parameters,
                             int64_t chunk_rows);

/// Likewise, but the log-probability of each label, [rows].
Tensor chunked_log_probabilities(const Tensor& hidden, const Tensor& labels,
                                 const LogitsFunction& logits, const Tensors& parameters,
                                 int64_t chunk_rows);

}  // namespace troupe::lm
