// Attention, one head and one block of queries at a time. Only a block's scores exist at once, and
// a causal block skips the keys after its last query. Backward recomputes the weights from the
// saved normalizers, and the dropout mask from the draw.

#include "cpu/backend.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/simd.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu {
namespace {

using Floats = Matrix<float>;

constexpr int64_t block_rows = 64;

/// The queries [first, first + rows), and the keys [0, keys) that any of them sees.
struct Block {
  int64_t first, rows, keys;
};

/// How many query heads share one head of keys and values.
int64_t group_size(const AttentionArgs& args) {
  return args.inputs.query.size(1) / args.inputs.key.size(1);
}

class Head {
 public:
  Head(const AttentionArgs& args, int64_t index)
      : args_(&args),
        index_(index),
        query_(Floats::of(args.inputs.query, index)),
        key_(Floats::of(args.inputs.key, index / group_size(args))),
        value_(Floats::of(args.inputs.value, index / group_size(args))),
        normalizers_(Floats::of(args.normalizers, index)),
        scale_(static_cast<float>(args.scale)),
        scratch_(empty({2 * block_rows + 1, key_.rows})) {}

  void forward(Floats out) const {
    for (int64_t first = 0; first < query_.rows; first += block_rows) {
      const Block block = block_at(first);
      const Floats weights = scores(block);
      for (int64_t i = 0; i < block.rows; ++i) {
        float* row = weights.row(i);
        const int64_t seen = keys_seen(first + i);
        const auto [peak, log_mass] = simd_->softmax(row, seen);
        normalizers_(first + i, 0) = peak;
        normalizers_(first + i, 1) = log_mass;
        if (const float* mask = dropout_mask(first + i)) simd_->multiply(row, mask, seen);
        std::fill(row + seen, row + block.keys, 0.F);
      }
      gemm(out.slice(first, block.rows), weights, value_.slice(0, block.keys), false);
    }
  }

  // Starts from the last block. That block sees every key, so it can overwrite the gradients of the
  // keys and values, unless an earlier head of the group has written them.
  void backward(Floats grad, Floats grad_query, Floats grad_key, Floats grad_value) const {
    const int64_t last = (query_.rows - 1) / block_rows * block_rows;
    for (int64_t first = last; first >= 0; first -= block_rows) {
      const Block block = block_at(first);
      const Floats grad_out = grad.slice(first, block.rows);
      const Floats weights = scores(block);
      const Floats grad_scores = scratch(block_rows, block);
      gemm(grad_scores, grad_out, value_.slice(0, block.keys).transposed(), false);

      for (int64_t i = 0; i < block.rows; ++i) {
        float* weight_row = weights.row(i);
        float* grad_row = grad_scores.row(i);
        const int64_t seen = keys_seen(first + i);
        const float* mask = dropout_mask(first + i);
        const Normalizer normalizer{normalizers_(first + i, 0), normalizers_(first + i, 1)};
        if (mask != nullptr) simd_->multiply(grad_row, mask, seen);
        simd_->softmax_backward(weight_row, grad_row, normalizer, seen);
        if (mask != nullptr) simd_->multiply(weight_row, mask, seen);
        std::fill(weight_row + seen, weight_row + block.keys, 0.F);
        std::fill(grad_row + seen, grad_row + block.keys, 0.F);
      }

      const bool accumulate = first != last || index_ % group_size(*args_) != 0;
      gemm(grad_value.slice(0, block.keys), weights.transposed(), grad_out, accumulate);
      gemm(grad_key.slice(0, block.keys), grad_scores.transposed(), query_.slice(first, block.rows),
           accumulate, scale_);
      gemm(grad_query.slice(first, block.rows), grad_scores, key_.slice(0, block.keys), false,
           scale_);
    }
  }

 private:
  int64_t keys_seen(int64_t query) const {
    return args_->causal ? key_.rows - query_.rows + query + 1 : key_.rows;
  }

  Block block_at(int64_t first) const {
    const int64_t rows = std::min(block_rows, query_.rows - first);
    return {first, rows, keys_seen(first + rows - 1)};
  }

  Floats scratch(int64_t first_row, const Block& block) const {
    return {Floats::of(scratch_).row(first_row), block.rows, block.keys, block.keys};
  }

  Floats scores(const Block& block) const {
    const Floats scores = scratch(0, block);
    gemm(scores, query_.slice(block.first, block.rows), key_.slice(0, block.keys).transposed(),
         false, scale_);
    return scores;
  }

  /// What dropout multiplies a query's weights by, valid until the next call; null without dropout.
  const float* dropout_mask(int64_t query) const {
    if (args_->dropout == 0) return nullptr;
    float* mask = Floats::of(scratch_).row(2 * block_rows);
    simd_->uniform(mask, RandomSequence(args_->draw), (index_ * query_.rows + query) * key_.rows,
                   keys_seen(query));
    simd_->to_dropout_mask(mask, static_cast<float>(args_->dropout), keys_seen(query));
    return mask;
  }

  const Simd* simd_ = &simd();
  const AttentionArgs* args_;
  int64_t index_;
  Floats query_, key_, value_, normalizers_;
  float scale_;
  Tensor scratch_;  // A block of scores, a block of their gradients, and one row of mask.
};

/// One thread visits each run of `together` heads, in order.
void each_head(const AttentionArgs& args, int64_t together,
               const std::function<void(int64_t)>& visit) {
  const Tensor& query = args.inputs.query;
  const int64_t cost = 8 * query.size(2) * args.inputs.key.size(2) * together;
  parallel_for(query.size(0) * query.size(1) / together, cost, [&](int64_t begin, int64_t end) {
    for (int64_t head = begin * together; head < end * together; ++head) visit(head);
  });
}

}  // namespace

void attention(const AttentionArgs& args) {
  each_head(args, 1, [&](int64_t i) { Head(args, i).forward(Floats::of(args.out, i)); });
}

void attention_backward(const AttentionArgs& args, const Tensor& grad,
                        const AttentionInputs& grad_inputs) {
  const int64_t group = group_size(args);
  each_head(args, group, [&](int64_t i) {
    Head(args, i).backward(Floats::of(grad, i), Floats::of(grad_inputs.query, i),
                           Floats::of(grad_inputs.key, i / group),
                           Floats::of(grad_inputs.value, i / group));
  });
}

}  // namespace troupe::cpu
