#pragma once

#include <map>
#include <set>
#include <vector>

#include "model/built_layer.hpp"
#include "partition/stage_weights.hpp"
#include "transfer/collective.hpp"

namespace troupe::pipeline {

class Stage;

/// Sums one stage's gradients with those of its peers in the other replicas. Tasks on the stage's
/// compute stream call it.
///
/// A layer's sum sets out on a second stream as soon as the step's last microbatch is through with
/// the layer, and so travels while the backward pass goes on. The replicas must agree on an order,
/// which is from the last layer to the first, and then the tied weights. Sums over a communicator
/// take their turns on the router's link stream.
class ReplicaSum {
 public:
  explicit ReplicaSum(Stage& stage);
  void attach(const StageWeights& weights, const std::map<int, const BuiltLayer*>& layers);

  /// The layer's gradients for this step are whole.
  void finished(uint64_t epoch, int layer);
  /// Sends off the sums of all the layers that are left. It comes before the tied gradients move.
  void send_layers(uint64_t epoch);
  /// Sums the rest, and waits for all of it. Every replica also gets all the replicas'
  /// observations, in the order of their microbatches.
  void complete(uint64_t epoch, nn::Observations& observations);
  /// After a step that has failed.
  void start_over();

  const StreamPtr& stream() const { return stream_; }
  /// Any thread may call it.
  void abort_before(uint64_t epoch) { collective_->abort_before(epoch); }

 private:
  void send_next(uint64_t epoch);
  void queue(uint64_t epoch, Stream::Task task) const;

  Stage* stage_;
  std::unique_ptr<Collective> collective_;
  StreamPtr stream_;
  std::vector<std::pair<int, Tensors>> parameters_;  // By layer, in the order of their sums.
  std::vector<nn::Module*> modules_;

  std::set<int> finished_;
  size_t sent_ = 0;
  std::vector<uint8_t> had_gradient_;  // By parameter, in the same order.
};

}  // namespace troupe::pipeline
