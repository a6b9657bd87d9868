// Attention, one head and one block of queries at a time. Only a block's scores exist at once, and
// a causal block skips the keys after its last query and before its first window. Backward
// recomputes the weights from the saved normalizers, and the dropout mask from the draw.
//
// Scores have a row for each key and a column for each query. So a product reads the keys where
// they lie, and a softmax runs down the lanes of a vector without ever adding across them.

#include <limits>

#include "cpu/backend.hpp"
#include "cpu/blocking.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/simd.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu {
namespace {

using Floats = Matrix<float>;

constexpr int64_t widest_block = 64;

/// The queries [first, first + count), and the keys [first_key, first_key + keys) that any of them
/// sees.
struct QueryBlock {
  int64_t first, count, first_key, keys;

  Floats keys_in(const Floats& x) const { return x.slice(first_key, keys); }
};

/// How many query heads share one head of keys and values.
int64_t group_size(const AttentionArgs& args) {
  return args.inputs.query.size(1) / args.inputs.key.size(1);
}

/// One thread's memory, and the heads that it computes there.
class Heads {
 public:
  explicit Heads(const AttentionArgs& args)
      : args_(&args),
        queries_(args.inputs.query.size(2)),
        keys_(args.inputs.key.size(2)),
        // Wide blocks make longer products, and narrow ones waste less above the diagonal.
        block_width_(args.causal && keys_ < 512 ? widest_block / 2 : widest_block),
        scale_(static_cast<float>(args.scale)) {}

  void forward(int64_t head) {
    load_keys(head);
    const Floats query = Floats::of(args_->inputs.query, head);
    const Floats out = Floats::of(args_->out, head);
    const Floats normalizers = Floats::of(args_->normalizers, head);
    for (int64_t first = 0; first < queries_; first += block_width_) {
      const QueryBlock block = block_at(first);
      const Floats weights = scores(block, query);
      simd_->softmax_columns(weights, peaks_.data(), log_masses_.data());
      for (int64_t i = 0; i < block.count; ++i) {
        normalizers(first + i, 0) = peaks_[i];
        normalizers(first + i, 1) = log_masses_[i];
      }
      if (args_->dropout > 0) multiply(weights, dropout_mask(head, block));
      gemm({out.slice(first, block.count)}, used(weights, block).transposed(),
           block.keys_in(value_));
    }
  }

  // Starts from the last block. That block overwrites the gradients of the keys and values that it
  // sees, unless an earlier head of the group has written them.
  void backward(int64_t head, const Tensor& grad_out, const AttentionInputs& grads) {
    load_keys(head);
    const int64_t group = group_size(*args_);
    const Floats query = Floats::of(args_->inputs.query, head);
    const Floats normalizers = Floats::of(args_->normalizers, head);
    const int64_t last = (queries_ - 1) / block_width_ * block_width_;
    if (head % group == 0) {
      for (const Tensor& sums : {grads.key, grads.value}) {
        const Floats unseen = Floats::of(sums, head / group).slice(0, first_key_seen(last));
        for (int64_t i = 0; i < unseen.rows; ++i) std::fill_n(unseen.row(i), unseen.columns, 0.F);
      }
    }
    for (int64_t first = last; first >= 0; first -= block_width_) {
      const QueryBlock block = block_at(first);
      const Floats grad = Floats::of(grad_out, head).slice(first, block.count);
      const Floats weights = scores(block, query);
      const Floats grad_scores = times_columns(grad_scores_, block.keys_in(value_), grad, 1);
      for (int64_t i = 0; i < weights.columns; ++i) {
        peaks_[i] = i < block.count ? normalizers(first + i, 0) : 0;
        log_masses_[i] = i < block.count ? normalizers(first + i, 1) : 0;
      }
      const Floats mask = args_->dropout > 0 ? dropout_mask(head, block) : Floats{};
      if (mask.data != nullptr) multiply(grad_scores, mask);
      simd_->softmax_columns_backward(weights, grad_scores.data, peaks_.data(), log_masses_.data());
      if (mask.data != nullptr) multiply(weights, mask);

      const auto shared = [&](const Tensor& sums, float scale) {
        const Floats rows = block.keys_in(Floats::of(sums, head / group));
        return Result{rows, first != last || head % group != 0 ? rows : Floats{}, scale};
      };
      gemm(shared(grads.value, 1), used(weights, block), grad);
      gemm(shared(grads.key, scale_), used(grad_scores, block), query.slice(first, block.count));
      gemm({.out = Floats::of(grads.query, head).slice(first, block.count), .scale = scale_},
           used(grad_scores, block).transposed(), block.keys_in(key_));
    }
  }

 private:
  /// A matrix in `memory`, which grows as needed.
  static Floats matrix_in(Tensor& memory, int64_t rows, int64_t columns) {
    if (!memory.defined() || memory.numel() < rows * columns) memory = empty({rows * columns});
    return {memory.data<float>(), rows, columns, columns};
  }

  /// Without the columns that only fill a vector.
  static Floats used(const Floats& x, const QueryBlock& block) {
    return x.part(0, 0, x.rows, block.count);
  }

  /// Several blocks read the keys and values, so it pays to gather them from among other heads'.
  void load_keys(int64_t head) {
    const int64_t shared = head / group_size(*args_);
    if (shared == std::exchange(loaded_, shared)) return;
    const auto compact = [&](Tensor& memory, const Tensor& heads) {
      const Floats x = Floats::of(heads, shared);
      if (queries_ <= block_width_) return x;
      const Floats copy =
          matrix_in(memory, x.rows, spread_stride(x.columns)).part(0, 0, x.rows, x.columns);
      widen(copy, x);
      return copy;
    };
    key_ = compact(key_memory_, args_->inputs.key);
    value_ = compact(value_memory_, args_->inputs.value);
  }

  int64_t keys_seen(int64_t query) const {
    return args_->causal ? keys_ - queries_ + query + 1 : keys_;
  }

  int64_t first_key_seen(int64_t query) const {
    return args_->window > 0 ? std::max<int64_t>(keys_seen(query) - args_->window, 0) : 0;
  }

  QueryBlock block_at(int64_t first) const {
    const int64_t count = std::min(block_width_, queries_ - first);
    const int64_t first_key = first_key_seen(first);
    return {first, count, first_key, keys_seen(first + count - 1) - first_key};
  }

  /// The transpose of `x`, with columns of zeros up to a whole vector.
  Floats as_columns(Tensor& memory, const Floats& x) const {
    const int64_t columns = round_up(x.rows, simd_->width);
    const Floats result = matrix_in(memory, x.columns, columns);
    if (columns > x.rows) std::fill_n(result.data, result.rows * columns, 0.F);
    widen(result, x.transposed());
    return result;
  }

  /// scale * `keyed` times `as_columns(block)`.
  Floats times_columns(Tensor& memory, const Floats& keyed, const Floats& block, float scale) {
    const Floats columns = as_columns(columns_, block);
    const Floats out = matrix_in(memory, keys_, columns.columns).slice(0, keyed.rows);
    gemm({.out = out, .scale = scale}, keyed, columns);
    return out;
  }

  Floats scores(const QueryBlock& block, const Floats& query) {
    const Floats result =
        times_columns(scores_, block.keys_in(key_), query.slice(block.first, block.count), scale_);
    constexpr float hidden = -std::numeric_limits<float>::infinity();
    const int64_t seen_by_first = keys_seen(block.first) - block.first_key;
    for (int64_t key = seen_by_first; key < block.keys; ++key) {
      std::fill_n(result.row(key), key - seen_by_first + 1, hidden);
    }
    for (int64_t i = 1; args_->window > 0 && i < block.count; ++i) {
      const int64_t passed = first_key_seen(block.first + i) - block.first_key;
      if (passed > 0) std::fill_n(result.row(passed - 1) + i, block.count - i, hidden);
    }
    return result;
  }

  /// What dropout multiplies a block's weights by.
  Floats dropout_mask(int64_t head, const QueryBlock& block) {
    const Floats by_query = matrix_in(draws_, block.count, block.keys);
    for (int64_t i = 0; i < block.count; ++i) {
      simd_->uniform(by_query.row(i), RandomSequence(args_->draw),
                     (head * queries_ + block.first + i) * keys_ + block.first_key, block.keys);
    }
    simd_->to_dropout_mask(by_query.data, static_cast<float>(args_->dropout),
                           block.count * block.keys);
    return as_columns(mask_, by_query);
  }

  void multiply(const Floats& x, const Floats& factors) const {
    simd_->multiply(x.data, factors.data, x.rows * x.columns);
  }

  const Simd* simd_ = &simd();
  const AttentionArgs* args_;
  int64_t queries_, keys_, block_width_;
  float scale_;
  int64_t loaded_ = -1;  // The head whose keys and values these are:
  Floats key_{}, value_{};
  std::array<float, widest_block> peaks_{}, log_masses_{};
  Tensor key_memory_, value_memory_, columns_, scores_, grad_scores_, draws_, mask_;
};

/// One thread visits each run of `together` heads, in order.
void each_head(const AttentionArgs& args, int64_t together,
               const std::function<void(Heads&, int64_t)>& visit) {
  const Tensor& query = args.inputs.query;
  const int64_t cost = 8 * std::max<int64_t>(query.size(2), 8) * args.inputs.key.size(2) * together;
  parallel_for(query.size(0) * query.size(1) / together, cost, [&](int64_t begin, int64_t end) {
    Heads heads(args);
    for (int64_t head = begin * together; head < end * together; ++head) visit(heads, head);
  });
}

}  // namespace

void attention(const AttentionArgs& args) {
  each_head(args, 1, [](Heads& heads, int64_t head) { heads.forward(head); });
}

void attention_backward(const AttentionArgs& args, const Tensor& grad,
                        const AttentionInputs& grad_inputs) {
  each_head(args, group_size(args),
            [&](Heads& heads, int64_t head) { heads.backward(head, grad, grad_inputs); });
}

}  // namespace troupe::cpu
