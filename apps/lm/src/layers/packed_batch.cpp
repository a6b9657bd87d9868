#include "troupe/lm/packed_batch.hpp"

#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/indexing.hpp"
#include "troupe/tensor/losses.hpp"

namespace troupe::lm {
namespace {

/// The number of tensors in a packed `Batch`. The lengths follow them as plain numbers, so that a
/// stage on a GPU has the lengths on the host.
constexpr size_t packed_tensors = 4;

}  // namespace

PackedBatch PackedBatch::pack(const std::vector<Example>& samples) {
  Tensors ids;
  std::vector<int64_t> positions;
  std::vector<int64_t> labelled;
  std::vector<int64_t> labels;
  std::vector<int64_t> lengths;
  for (const auto& [input, target] : samples) {
    if (input.tensor().rank() != 1 || input.tensor().shape() != target.tensor().shape()) {
      throw ShapeError("pack: the ids {} and the targets {} are not two rows of one length",
                       input.tensor().shape(), target.tensor().shape());
    }
    ids.push_back(input.tensor());
    lengths.push_back(input.tensor().numel());
    for (int64_t position = 0; const int64_t label : target.tensor().to_vector<int64_t>()) {
      if (label != ignore_index) {
        labelled.push_back(std::ssize(positions));
        labels.push_back(label);
      }
      positions.push_back(position++);
    }
  }
  return {cat(ids).unsqueeze(0), tensor(positions), tensor(labelled), tensor(labels), lengths};
}

bool PackedBatch::matches(const Batch& batch) { return batch.size() > packed_tensors; }

PackedBatch PackedBatch::from_batch(const Batch& batch) {
  PackedBatch packed{batch[0].tensor(), batch[1].tensor(), batch[2].tensor(), batch[3].tensor()};
  for (size_t i = packed_tensors; i < batch.size(); ++i) {
    if (batch[i].is_flag()) {
      packed.gives_log_probabilities = true;
    } else {
      packed.lengths.push_back(batch[i].integer());
    }
  }
  return packed;
}

Batch PackedBatch::to_batch() const {
  std::vector<Value> values{x, positions, labelled, labels};
  values.insert(values.end(), lengths.begin(), lengths.end());
  if (gives_log_probabilities) values.emplace_back(true);
  return values;
}

}  // namespace troupe::lm
