#pragma once

#include <cstdint>
#include <vector>

#include "troupe/pipeline/data.hpp"

namespace troupe::lm {

/// A microbatch without padding: its samples lie end to end, and attention and positions restart at
/// each sample. The labels travel through the layers, so that the head computes logits only for
/// labelled tokens.
struct PackedBatch {
  Tensor x;          ///< The ids [1, time], or a layer's output [1, time, width].
  Tensor positions;  ///< i64 [time], each within its own sample.
  Tensor labelled;   ///< i64 [labels]: the indices in time of the labelled tokens.
  Tensor labels;     ///< i64 [labels]
  std::vector<int64_t> lengths;
  /// Whether the model's output is each label's log-probability, [labels], for a loss of the
  /// caller's own. The routers' loss is then left out.
  bool gives_log_probabilities = false;

  /// Each sample has ids [length], and targets [length] that are `ignore_index` where not learned.
  static PackedBatch pack(const std::vector<Example>& samples);

  /// Whether `batch` came from `to_batch`.
  static bool matches(const Batch& batch);
  static PackedBatch from_batch(const Batch& batch);
  Batch to_batch() const;
};

/// For `PipeOptions::loss`, where the inputs are packed batches: the cross-entropy of the next
/// token. It needs no target.
inline constexpr auto packed_loss = "packed cross_entropy";

}  // namespace troupe::lm
