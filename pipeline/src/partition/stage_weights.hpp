#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "model/built_layer.hpp"
#include "protocol/job.hpp"
#include "protocol/state.hpp"

namespace troupe::pipeline {

/// Contiguous, and never the same memory. Quantized blocks become f32.
Tensor host_copy(const Tensor& x, std::optional<DType> dtype = {});

/// One stage's parameters and buffers, and its optimizer. Only the stage's stream touches it.
///
/// Each layer that uses a tied weight has its own handle on it, and so its own sum of gradients.
/// Every stage with a copy adds those sums in layer order and makes the same update.
class StageWeights {
 public:
  /// `layers` are the stage's own, by index. The job must outlive this.
  StageWeights(const Job& job, const Model& model, int stage,
               const std::map<int, const BuiltLayer*>& layers);

  /// `slot` is as in `StateItem`, and `first_row` as in `Assign`.
  void assign(int tensor, const Tensor& value, const std::string& slot,
              std::optional<int64_t> updates, int64_t first_row);
  Tensor fetch(int tensor) const;

  /// The tensors that this stage has a copy of.
  std::vector<int> tensors() const;
  /// One of those where it lies, and in the type that it is held in.
  TensorValues values(int tensor);
  /// Sets it from host memory. Returns whether the stage now computes on any of that very memory.
  bool adopt(int tensor, const TensorValues& values);
  /// The tensors that this stage owns and their optimizer's state, each where it lies and in
  /// the type that it is held in.
  std::pair<std::vector<StateItem>, Tensors> state();
  /// Tied ones, whose gradients are whole only after `sum_ties`, are under -1.
  std::map<int, Tensors> trained_by_layer() const;
  /// Frozen ones too.
  Tensors parameters() const;

  /// Calls `send(other stage, term)` for each term that another stage needs.
  void share_ties(const std::function<void(int, TiedTerm)>& send) const;
  /// How many terms the other stages send to `stage` in that way.
  static size_t terms_due(const Job& job, int stage);
  void sum_ties(const std::vector<TiedTerm>& received);
  /// Of the gradients of the tensors that this stage owns.
  std::vector<SquaredNorm> norms() const;

  void update(double grad_scale, const std::vector<double>& rates);
  void drop_gradients();

 private:
  struct Held {
    Tensor tensor;                 // The first of the handles.
    Tensors handles;               // By use; undefined for a use on another stage.
    size_t group = 0, member = 0;  // Its place in the optimizer, if it is trained.
  };

  bool owns(int tensor) const;
  optim::State& state_of(const Held& held);

  static void sum_tie(int index, const Held& held, const std::vector<TiedTerm>& received);

  const Job* job_;
  int stage_;
  std::map<int, Held> held_;  // By position in the inventory.
  optim::Optimizer optimizer_;
};

}  // namespace troupe::pipeline
