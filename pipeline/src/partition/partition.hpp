#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "partition/captured_pass.hpp"
#include "partition/layer_range.hpp"

namespace troupe::pipeline {

/// Runs the passes of a range of layers, and holds what each microbatch keeps between its forward
/// and backward pass. Only the stage's stream touches a partition.
class Partition {
 public:
  Partition(const Job& job, const Model& model, int index);
  Partition(const Partition&) = delete;
  Partition& operator=(const Partition&) = delete;

  const std::vector<BuiltLayer>& layers() const { return range_.layers(); }

  /// Takes the values on the wires that enter the partition, and returns those on the wires that
  /// leave it.
  Values forward(const Pass& pass, int microbatch, Values inputs, nn::Observations& observations);
  /// The reverse of `forward`, for gradients. With `split`, the weights' gradients wait for
  /// `weight_gradient`. `done` is called at least once for each layer, as soon as the layer's
  /// weights have the microbatch's gradients.
  ValueGradients backward(const Pass& pass, int microbatch, ValueGradients gradients, bool split,
                          const LayerRange::LayerDone& done);
  void weight_gradient(const Pass& pass, int microbatch, const LayerRange::LayerDone& done);

  void forget(const Pass& pass);
  void forget_all();

 private:
  /// What one microbatch keeps from its forward pass for its backward pass.
  struct Tape {
    std::vector<LayerRange::Segment> segments;
    std::vector<std::pair<int, autograd::DeferredGradients>> weights;  // By layer, from the last.
    // Replaces `segments` and `weights` if the pass is replayed from graphs.
    std::shared_ptr<CapturedPass> captured;
    // Replaces all of the above if the forward pass will be recomputed.
    std::optional<Values> inputs;
    bool is_constant = false;  // No output needs a gradient, so there is nothing to recompute.
  };

  void finish(const Pass& pass, int microbatch, const LayerRange::LayerDone& done);
  /// `tape` and `observations` may be null.
  Values run(const Pass& pass, int microbatch, Values inputs, Tape* tape,
             nn::Observations* observations);

  LayerRange range_;
  uint64_t seed_;
  Recompute recompute_;
  std::optional<CapturedPasses> captured_;
  std::map<std::pair<uint64_t, int>, Tape> tapes_;  // By pass and microbatch.
  uint64_t session_ = 0;
  std::any cache_;  // Of the layers, for that session.
};

}  // namespace troupe::pipeline
