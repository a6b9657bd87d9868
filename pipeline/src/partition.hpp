#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "built_layer.hpp"
#include "job.hpp"
#include "troupe/actors/boundary.hpp"

namespace troupe::pipeline {

/// What some wires carry for one microbatch.
using Values = std::map<WireId, Batch>;
using ValueGradients = std::map<WireId, Tensors>;

/// The computing side of a run of layers. Only its stage's stream touches it.
///
/// Every layer is its own autograd graph, between a `Recv` and a `Send`, just as if the pipeline
/// were cut on both sides of it. That is why moving a cut changes no bit of any gradient.
class Partition {
 public:
  Partition(const Job& job, const Model& model, int index);

  const std::vector<BuiltLayer>& layers() const { return layers_; }

  /// From the wires that enter the partition to those that leave it.
  Values forward(const Pass& pass, int microbatch, Values inputs, nn::Observations& observations);
  /// The other way. With `split`, the weights' gradients wait for `weight_gradient`.
  ValueGradients backward(const Pass& pass, int microbatch, ValueGradients gradients, bool split);
  void weight_gradient(const Pass& pass, int microbatch);

  void forget(const Pass& pass);
  void forget_all();

 private:
  using Wires = std::map<WireId, Wiring::Wire>;

  /// One layer's graph for one microbatch.
  struct Segment {
    int layer = 0;
    std::vector<std::pair<WireId, Recv>> inputs;
    std::vector<std::pair<WireId, size_t>> outputs;  // How many of the sent tensors each one has.
    std::optional<Send> send;
  };

  /// What a microbatch keeps between its passes.
  struct Tape {
    std::vector<Segment> segments;
    std::optional<Values> inputs;  // Instead of the segments, when it will be recomputed.
    bool is_constant = false;      // No output needs a gradient, so there is nothing to recompute.
    autograd::DeferredGradients weights;
  };

  Values run(const Pass& pass, int microbatch, Values values, std::vector<Segment>* keep) const;
  Segment run_layer(const Wires& wires, int layer, const MicrobatchKey& key, Values& values) const;
  std::string name_of(int layer) const;

  Wiring wiring_;
  std::vector<BuiltLayer> layers_;
  LossFunction loss_;  // Null unless this is the last partition.
  uint64_t seed_;
  Recompute recompute_;
  std::map<std::pair<uint64_t, int>, Tape> tapes_;  // By pass and microbatch.
};

}  // namespace troupe::pipeline
