#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "captured_pass.hpp"
#include "layer_range.hpp"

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
  /// The other way. With `split`, the weights' gradients wait for `weight_gradient`.
  ValueGradients backward(const Pass& pass, int microbatch, ValueGradients gradients, bool split);
  void weight_gradient(const Pass& pass, int microbatch);

  void forget(const Pass& pass);
  void forget_all();

 private:
  struct Tape {
    std::vector<LayerRange::Segment> segments;
    autograd::DeferredGradients weights;
    std::shared_ptr<CapturedPass> captured;  // Instead of those two, when it is replayed.
    std::optional<Values> inputs;            // Instead of all that, when it will be recomputed.
    bool is_constant = false;  // No output needs a gradient, so there is nothing to recompute.
  };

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
