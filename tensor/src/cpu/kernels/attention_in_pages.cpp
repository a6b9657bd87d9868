// Attention over a paged cache. The queries of one block, with all the heads that share their keys,
// are the rows of two products with each page.
//
// A query's softmax covers exactly the keys that it sees. Its values add a page at a time, and a
// key that it does not see adds an exact zero. So the other queries of its block change no bit.

#include <atomic>

#include "cpu/backend.hpp"
#include "cpu/blocking.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/simd.hpp"

namespace troupe::cpu {
namespace {

/// Some consecutive queries of one sequence.
struct PagedBlock {
  const PagedSequence* sequence;
  int64_t row, position, count;
};

/// One thread's memory, and the blocks that it computes there.
class PagedHeads {
 public:
  PagedHeads(const Tensor& query, const PagedCache& cache, const PagedAttentionOptions& options,
             const Tensor& out)
      : query_(query.data<float>()),
        out_(out.data<float>()),
        cache_(&cache),
        heads_(query.size(1)),
        group_(heads_ / cache.keys.size(0)),
        features_(query.size(2)),
        window_(options.window),
        scale_(static_cast<float>(options.scale.value_or(1))) {}

  void attend(const PagedBlock& block, int64_t key_head) {
    const int64_t rows = block.count * group_;
    const int64_t first = first_seen(block.position) / page_tokens * page_tokens;
    const int64_t keys = block.position + block.count - first;
    const Matrix<float> heads = matrix_in(heads_memory_, rows, features_);
    const Matrix<float> scores = matrix_in(scores_memory_, rows, keys);
    const auto offset_of = [&](int64_t row) {
      return ((block.row + row / group_) * heads_ + key_head * group_ + row % group_) * features_;
    };
    const auto page_at = [&](const Tensor& pages, int64_t key) {
      return Matrix<float>::of(pages, key_head)
          .slice(block.sequence->slot_of(first + key), std::min(page_tokens, keys - key));
    };

    for (int64_t i = 0; i < rows; ++i) std::copy_n(query_ + offset_of(i), features_, heads.row(i));
    for (int64_t key = 0; key < keys; key += page_tokens) {
      gemm({.out = scores.part(0, key, rows, page_tokens), .scale = scale_}, heads,
           page_at(cache_->keys, key).transposed());
    }
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t position = block.position + i / group_;
      softmax_between(scores.row(i), first_seen(position) - first, position + 1 - first, keys);
    }
    for (int64_t key = 0; key < keys; key += page_tokens) {
      gemm({heads, key > 0 ? heads : Matrix<float>{}}, scores.part(0, key, rows, page_tokens),
           page_at(cache_->values, key));
    }
    for (int64_t i = 0; i < rows; ++i) std::copy_n(heads.row(i), features_, out_ + offset_of(i));
  }

 private:
  static Matrix<float> matrix_in(std::vector<float>& memory, int64_t rows, int64_t columns) {
    memory.resize(std::max<size_t>(memory.size(), rows * spread_stride(columns)));
    return {memory.data(), rows, columns, spread_stride(columns)};
  }

  int64_t first_seen(int64_t position) const {
    return window_ > 0 ? std::max<int64_t>(position + 1 - window_, 0) : 0;
  }

  /// The softmax of scores [begin, end), with zeros in the rest of the `count`.
  void softmax_between(float* scores, int64_t begin, int64_t end, int64_t count) const {
    float* seen = scores + begin;
    simd_->scaled_softmax(seen, seen, simd_->normalizer(seen, end - begin), 1, end - begin);
    std::fill(scores, seen, 0.F);
    std::fill(scores + end, scores + count, 0.F);
  }

  const Simd* simd_ = &simd();
  const float* query_;
  float* out_;
  const PagedCache* cache_;
  int64_t heads_, group_, features_, window_;
  float scale_;
  std::vector<float> heads_memory_, scores_memory_;
};

void write_slots(const Tensor& pages, const Tensor& x, const PagedBlock& block) {
  const int64_t heads = x.size(1);
  const int64_t features = x.size(2);
  const float* from = x.data<float>() + block.row * heads * features;
  auto* to = pages.data<float>();
  for (int64_t i = 0; i < block.count; ++i) {
    const int64_t slot = block.sequence->slot_of(block.position + i);
    for (int64_t head = 0; head < heads; ++head, from += features) {
      std::copy_n(from, features, to + (head * pages.size(1) + slot) * features);
    }
  }
}

}  // namespace

void paged_attention(const AttentionInputs& inputs, const PagedCache& cache,
                     const std::vector<PagedSequence>& sequences,
                     const PagedAttentionOptions& options, const Tensor& out) {
  const int64_t key_heads = inputs.key.size(1);
  const int64_t block_queries = std::max<int64_t>(96 * key_heads / inputs.query.size(1), 1);
  std::vector<PagedBlock> blocks;
  int64_t cost = 0;
  for (int64_t row = 0; const PagedSequence& sequence : sequences) {
    for (int64_t done = 0; done < sequence.length; done += block_queries) {
      const PagedBlock& block =
          blocks.emplace_back(PagedBlock{&sequence, row + done, sequence.cached + done,
                                         std::min(block_queries, sequence.length - done)});
      write_slots(cache.keys, inputs.key, block);
      write_slots(cache.values, inputs.value, block);
      cost += (block.position + block.count) * (block.count + 2) * inputs.key.numel() /
              inputs.key.size(0);
    }
    row += sequence.length;
  }
  // The blocks differ widely in cost, so each thread takes the next one when it is free.
  const int64_t items = std::ssize(blocks) * key_heads;
  std::atomic<int64_t> next = 0;
  parallel_for(items, pieces(cost, items), [&](int64_t /*begin*/, int64_t /*end*/) {
    PagedHeads heads(inputs.query, cache, options, out);
    for (int64_t item = next++; item < items; item = next++) {
      heads.attend(blocks[item / key_heads], item % key_heads);
    }
  });
}

}  // namespace troupe::cpu
