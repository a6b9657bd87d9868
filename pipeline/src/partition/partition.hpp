#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "partition/captured_pass.hpp"
#include "partition/layer_range.hpp"

namespace troupe::pipeline {

/// The computing side of a run of layers, with what each microbatch keeps between its passes. Only
/// its stage's stream touches it.
class Partition {
 public:
  Partition(const Job& job, const Model& model, int index);
  Partition(const Partition&) = delete;
  Partition& operator=(const Partition&) = delete;

  const std::vector<BuiltLayer>& layers() const { return range_.layers(); }

  /// From the wires that enter the partition to those that leave it.
  Values forward(const Pass& pass, int microbatch, Values inputs, nn::Observations& observations);
  /// The other way. With `split`, the weights' gradients wait for `weight_gradient`. `done` hears
  /// of each layer at least once, as soon as its weights have the microbatch's gradients.
  ValueGradients backward(const Pass& pass, int microbatch, ValueGradients gradients, bool split,
                          const LayerRange::LayerDone& done);
  void weight_gradient(const Pass& pass, int microbatch, const LayerRange::LayerDone& done);

  void forget(const Pass& pass);
  void forget_all();

 private:
  struct Tape {
    std::vector<LayerRange::Segment> segments;
    std::vector<std::pair<int, autograd::DeferredGradients>> weights;  // By layer, from the last.
    std::shared_ptr<CapturedPass> captured;  // Instead of those two, when it is replayed.
    std::optional<Values> inputs;            // Instead of all that, when it will be recomputed.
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
};

}  // namespace troupe::pipeline
