#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "partition/layer_range.hpp"
#include "troupe/tensor/graph.hpp"

namespace troupe::pipeline {

/// Graphs of a partition's passes over one microbatch, and the memory that they work in. It serves
/// one microbatch at a time, from its forward pass to its last gradient.
class CapturedPass {
 public:
  /// For inputs like these. `range` must outlive it.
  CapturedPass(const LayerRange& range, const Pass& pass, const Values& inputs);

  Values forward(const MicrobatchKey& key, const Values& inputs, nn::Observations& observations);
  ValueGradients backward(const ValueGradients& gradients, bool split);
  void weight_gradient();

 private:
  struct Reverse {
    ValueGradients incoming, outgoing;
    std::optional<Graph> inputs, weights;  // Unless it is split, the first does both.
  };

  Reverse capture_reverse(const ValueGradients& gradients, bool split);

  const LayerRange* range_;
  Pass pass_;
  Tensor keys_;  // i64 [layers + 1, 2]: the `RandomDraw::key` of each layer, and of the loss.
  Values inputs_, outputs_;
  nn::Observations observations_;
  std::vector<LayerRange::Segment> segments_;
  Graph forward_;
  std::map<std::string, Reverse> reverses_;  // By which gradients come, and whether it is split.
  const Reverse* latest_ = nullptr;
};

/// Captures passes whose inputs are steady, as many as are in flight at once.
class CapturedPasses {
 public:
  explicit CapturedPasses(const LayerRange& range) : range_(&range) {}

  /// One that nobody else holds. Null unless the pass is for training, and the shapes and other
  /// values of `inputs` have come before, not long ago.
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
