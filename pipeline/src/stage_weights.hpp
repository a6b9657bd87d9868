#pragma once

#include <functional>
#include <map>
#include <vector>

#include "built_layer.hpp"
#include "job.hpp"

namespace troupe::pipeline {

/// One stage's parameters and buffers, and its optimizer. Only the stage's stream touches it.
///
/// Each layer that uses a tied weight has its own handle on it, and so its own sum of gradients.
/// Every stage with a copy adds those sums in layer order and makes the same update.
class StageWeights {
 public:
  /// `layers` are the stage's own, by index. The job must outlive this.
  StageWeights(const Job& job, const Model& model, int stage,
               const std::map<int, const BuiltLayer*>& layers);

  void assign(int tensor, const Tensor& value);
  Tensor fetch(int tensor) const;

  /// Calls `send(other stage, term)` for each term that another stage needs.
  void share_ties(const std::function<void(int, TiedTerm)>& send) const;
  /// How many terms the other stages send to `stage` in that way.
  static size_t terms_due(const Job& job, int stage);
  /// Completes the tied gradients, and returns the norms of the tensors that this stage owns.
  std::vector<SquaredNorm> measure(const std::vector<TiedTerm>& received);

  void update(double grad_scale, const std::vector<double>& rates);
  void drop_gradients();

 private:
  struct Held {
    Tensor tensor;    // The first of the handles.
    Tensors handles;  // By use; undefined for a use on another stage.
  };

  static void sum_tie(int index, const Held& held, const std::vector<TiedTerm>& received);

  const Job* job_;
  int stage_;
  std::map<int, Held> held_;  // By position in the inventory.
  optim::Optimizer optimizer_;
};

}  // namespace troupe::pipeline
