#pragma once

// Attention for generating. The keys and values of earlier tokens lie in a cache, in pages that any
// sequence may use, and that sequences with one prefix may share.

#include <cstdint>
#include <optional>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

inline constexpr int64_t page_tokens = 32;

/// `length` new tokens of a sequence, which follow `cached` earlier ones.
struct PagedSequence {
  int64_t cached = 0;
  int64_t length = 0;
  std::vector<int64_t> pages;  ///< Position p lies in `pages[p / page_tokens]`.

  int64_t slot_of(int64_t position) const {
    return pages[position / page_tokens] * page_tokens + position % page_tokens;
  }
};

/// Each is contiguous, and [heads, pages * page_tokens, features]. On the CPU they are f32.
struct PagedCache {
  Tensor keys, values;
};

struct PagedAttentionOptions {
  std::optional<double> scale;  ///< By default 1 / sqrt(features).
  int64_t window = 0;           ///< A query sees only this many keys, its own the last; 0 for all.
};

/// Writes `key` and `value` into the cache, and then gives each query's causal attention over its
/// own sequence. All three and the result are [time, heads, features], with the sequences end to
/// end in time. Heads are grouped as in `attention`. It records nothing for backward.
///
/// On the CPU, a query's result has the same bits whatever its neighbours and its pages are, and
/// however its sequence was divided into calls.
Tensor paged_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                       const PagedCache& cache, const std::vector<PagedSequence>& sequences,
                       const PagedAttentionOptions& options = {});

}  // namespace troupe
