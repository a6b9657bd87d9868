#include "troupe/tensor/paged_attention.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/backend.hpp"
#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

void check_paged(const Tensor& query, const Tensor& key, const Tensor& value,
                 const PagedCache& cache, const std::vector<PagedSequence>& sequences) {
  const bool fit = query.rank() == 3 && key.rank() == 3 && key.shape() == value.shape() &&
                   query.numel() > 0 && key.size(1) > 0 && query.size(1) % key.size(1) == 0 &&
                   query.size(0) == key.size(0) && query.size(2) == key.size(2);
  if (!fit) {
    throw ShapeError(
        "paged_attention: query {}, key {} and value {} do not fit as (time, heads, features)",
        query.shape(), key.shape(), value.shape());
  }
  for (const Tensor& part : {cache.keys, cache.values}) {
    if (part.rank() != 3 || part.shape() != Shape{key.size(1), cache.keys.size(1), key.size(2)} ||
        !part.is_contiguous() || part.device() != key.device()) {
      throw ShapeError("paged_attention: the cache {} is not (heads, slots, features) for key {}",
                       part.shape(), key.shape());
    }
  }
  const int64_t pages = cache.keys.size(1) / page_tokens;
  int64_t time = 0;
  for (const PagedSequence& sequence : sequences) {
    const auto exists = [&](int64_t page) { return page >= 0 && page < pages; };
    if (sequence.cached < 0 || sequence.length < 1 ||
        !std::ranges::all_of(sequence.pages, exists) ||
        sequence.cached + sequence.length > std::ssize(sequence.pages) * page_tokens) {
      throw ShapeError("paged_attention: {} tokens after {} do not fit {} pages in a cache of {}",
                       sequence.length, sequence.cached, sequence.pages.size(), pages);
    }
    time += sequence.length;
  }
  if (time != query.size(0)) {
    throw ShapeError("paged_attention: the sequences have {} new tokens, and the query {}", time,
                     query.size(0));
  }
}

/// Copies the sequences' rows of `x` into their slots of `pages`.
void write_pages(const Tensor& pages, const Tensor& x,
                 const std::vector<PagedSequence>& sequences) {
  for (int64_t row = 0; const PagedSequence& sequence : sequences) {
    const int64_t end = sequence.cached + sequence.length;
    for (int64_t position = sequence.cached; position < end;) {
      const int64_t count = std::min(end - position, page_tokens - position % page_tokens);
      pages.narrow(1, sequence.slot_of(position), count)
          .copy_(x.narrow(0, row, count).transpose(0, 1));
      row += count;
      position += count;
    }
  }
}

Tensor composed_paged(const Tensor& query, const PagedCache& cache,
                      const std::vector<PagedSequence>& sequences,
                      const PagedAttentionOptions& options) {
  Tensors results;
  for (int64_t row = 0; const PagedSequence& sequence : sequences) {
    const int64_t first =
        options.window > 0 ? std::max<int64_t>(sequence.cached + 1 - options.window, 0) : 0;
    std::vector<int64_t> slots(sequence.cached + sequence.length - first);
    for (int64_t position = first; int64_t& slot : slots) slot = sequence.slot_of(position++);
    const Tensor seen = tensor(slots).to(query.device());
    const auto gathered = [&](const Tensor& x) { return index_select(x, 1, seen).unsqueeze(0); };
    const Tensor queries = query.narrow(0, row, sequence.length).transpose(0, 1).unsqueeze(0);
    const Tensor mixed =
        attention(queries, gathered(cache.keys), gathered(cache.values),
                  {.causal = true, .scale = options.scale, .window = options.window});
    results.push_back(mixed[0].transpose(0, 1));
    row += sequence.length;
  }
  return cat(results);
}

}  // namespace

Tensor paged_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                       const PagedCache& cache, const std::vector<PagedSequence>& sequences,
                       const PagedAttentionOptions& options) {
  check_paged(query, key, value, cache, sequences);
  if (is_capturing()) throw Error("paged_attention: it cannot be part of a graph");
  const NoGrad no_grad;
  const bool has_kernel = query.device().is_cpu() && cache.keys.dtype() == DType::f32 &&
                          cache.values.dtype() == DType::f32;
  if (!has_kernel) {
    write_pages(cache.keys, key, sequences);
    write_pages(cache.values, value, sequences);
    return composed_paged(query, cache, sequences, options);
  }
  const auto ready = [](const Tensor& x) { return x.detach().to(DType::f32).contiguous(); };
  const AttentionInputs inputs{ready(query), ready(key), ready(value)};
  const Tensor out = empty(query.shape());
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(2))));
  launch([=] { cpu::paged_attention(inputs, cache, sequences, {scale, options.window}, out); });
  return out.to(query.dtype());
}

}  // namespace troupe
