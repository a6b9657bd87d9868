#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "troupe/pipeline/model.hpp"

namespace troupe {

class BuiltLayer;

/// Names the random numbers of one microbatch.
struct MicrobatchKey {
  uint64_t seed = 0;
  int64_t step = 0;    ///< From 0.
  int microbatch = 0;  ///< From 0 in each step, counting on through accumulated batches.

  /// The key that a layer draws from. The loss counts as the layer after the last.
  uint64_t for_layer(int layer) const;
};

/// A whole model as one plain module, with no pipeline. It starts with the weights that a `Pipe`
/// with the same seed starts with, and uses the same names.
class Chain {
 public:
  explicit Chain(const Model& model, uint64_t seed = 0);
  Chain(const Chain&) = delete;
  Chain& operator=(const Chain&) = delete;
  ~Chain();

  /// Draws from the calling thread's random numbers.
  Batch forward(const Batch& input);
  /// Draws the random numbers that a `Pipe` draws for that microbatch.
  Batch forward(const Batch& input, const MicrobatchKey& key);

  void train(bool training = true);
  /// Without the followers of ties.
  const std::vector<nn::NamedTensor>& named_tensors() const { return tensors_; }
  Tensors parameters() const;
  Weights weights() const;
  void load(const Weights& weights);

 private:
  std::vector<BuiltLayer> layers_;
  std::vector<nn::NamedTensor> tensors_;
};

}  // namespace troupe
