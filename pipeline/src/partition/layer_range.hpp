#pragma once

#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "model/built_layer.hpp"
#include "protocol/job.hpp"
#include "troupe/actors/boundary.hpp"
#include "troupe/tensor/random.hpp"

namespace troupe::pipeline {

/// What some wires carry for one microbatch.
using Values = std::map<WireId, Batch>;
using ValueGradients = std::map<WireId, Tensors>;

/// A partition's layers, and the loss if the partition is the last. This class knows nothing of
/// microbatches.
///
/// Every layer is its own autograd graph, between a `Recv` and a `Send`, just as if the pipeline
/// were cut on both sides of it. That is why moving a cut changes no bit of any gradient.
class LayerRange {
 public:
  /// One layer's graph for one microbatch.
  struct Segment {
    int layer = 0;
    std::vector<std::pair<WireId, Recv>> inputs;
    /// With the number of sent tensors on each wire.
    std::vector<std::pair<WireId, size_t>> outputs;
    std::optional<Send> send;
  };

  /// The random numbers that a layer draws from.
  using Randomness = std::function<RandomState(int layer)>;
  /// Called for each layer that a backward pass has finished. It may be null.
  using LayerDone = std::function<void(int layer)>;

  LayerRange(const Job& job, const Model& model, int partition);

  const std::vector<BuiltLayer>& layers() const { return layers_; }
  Device device() const { return device_; }

  /// Takes the values on the wires that enter the range, and returns those on the wires that leave
  /// it. The layers' graphs are appended to `keep`, unless that is null. Only the passes of a
  /// session have a `cache`.
  Values forward(const Pass& pass, const Randomness& randomness, Values values,
                 std::vector<Segment>* keep, std::any* cache = nullptr) const;
  /// Takes the gradients of the wires that leave the range, and returns those of the wires that
  /// enter it. Each segment is dropped when it is done, unless the options retain the graph.
  ValueGradients backward(const Pass& pass, std::vector<Segment>& segments,
                          ValueGradients gradients, const autograd::BackwardOptions& options,
                          const LayerDone& done = {}) const;

 private:
  using Wires = std::map<WireId, Wiring::Wire>;

  Segment run_layer(const Wires& wires, int layer, Values& values, std::any* cache) const;
  /// Throws the exception that is being handled again, with the layer's name in front.
  [[noreturn]] void blame(int layer) const;

  Wiring wiring_;
  Device device_;
  Precision precision_;
  std::vector<BuiltLayer> layers_;
  LossFunction loss_;  // Null unless this is the last partition.
};

}  // namespace troupe::pipeline
