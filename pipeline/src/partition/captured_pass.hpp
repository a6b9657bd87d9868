#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "partition/layer_range.hpp"
#include "troupe/tensor/graph.hpp"

namespace troupe::pipeline {

/// The captured graphs of a partition's forward and backward passes over one microbatch, and the
/// memory that they work in. They serve one microbatch at a time, from its forward pass to its last
/// gradient.
class CapturedPass {
 public:
  /// Captures the forward pass for inputs shaped like `inputs`. `range` must outlive this object.
  CapturedPass(const LayerRange& range, const Pass& pass, const Values& inputs);

  Values forward(const MicrobatchKey& key, const Values& inputs, nn::Observations& observations);
  ValueGradients backward(const ValueGradients& gradients, bool split);
  void weight_gradient();

 private:
  struct Reverse {
    ValueGradients incoming, outgoing;
    std::optional<Graph> inputs, weights;  // If not split, `inputs` computes both gradients.
  };

  Reverse capture_reverse(const ValueGradients& gradients, bool split);

  const LayerRange* range_;
  Pass pass_;
  Tensor keys_;  // i64 [layers + 1, 2]: the `RandomDraw::key` of each layer, and of the loss.
  Values inputs_, outputs_;
  nn::Observations observations_;
  std::vector<LayerRange::Segment> segments_;
  Graph forward_;
  // By the incoming gradients' signature, and whether the pass is split.
  std::map<std::string, Reverse> reverses_;
  const Reverse* latest_ = nullptr;
};

/// A cache of captured passes. For inputs whose shapes recur, it captures one pass for each
/// microbatch that is in flight at once.
class CapturedPasses {
 public:
  explicit CapturedPasses(const LayerRange& range) : range_(&range) {}

  /// A captured pass that nobody else holds. Null unless `pass` is for a backward pass, and inputs
  /// with the same shapes and non-tensor values have come recently.
  std::shared_ptr<CapturedPass> idle(const Pass& pass, const Values& inputs);

 private:
  struct Kind {
    std::string signature;
    std::vector<std::shared_ptr<CapturedPass>> passes;
  };

  const LayerRange* range_;
  std::vector<Kind> kinds_;  // The most recent is last.
};

}  // namespace troupe::pipeline
