#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "troupe/pipeline/schedule.hpp"

namespace troupe {

/// What a layer or a partition takes. Times are per microbatch, in any one unit.
struct Cost {
  double forward = 1;
  double input_gradient = 1;
  double weight_gradient = 1;
  int64_t state_bytes = 0;       ///< Weights, their gradients and the optimizer's state.
  int64_t activation_bytes = 0;  ///< What a microbatch keeps from its forward to its last gradient.
  double update = 0;             ///< Once per step: the gradients' norm, and the optimizer.
  /// For a layer that shares an earlier or later one's weight: that layer, and the weight's
  /// `update`, which is in that layer's and not in this one's.
  int tied_to = -1;
  double tied_update = 0;

  /// Tensors for a later layer. If that is on another stage, it takes each of the two stages `time`
  /// to pass them on, and as long again for their gradients.
  struct Delivery {
    int to = 0;
    double time = 0;
    int64_t bytes = 0;  ///< The planner charges for links only if some delivery has this.
  };
  std::vector<Delivery> deliveries;
  int64_t tied_bytes = 0;  ///< Of the gradient of the weight in `tied_to`.
  /// The floating-point operations that `forward` stands for. With none, times are seconds.
  double operations = 0;

  double time() const { return forward + input_gradient + weight_gradient; }
};

/// One simulated step.
struct Timeline {
  struct Span {
    Action action;
    double begin = 0, end = 0;
  };

  struct Stage {
    std::vector<Span> spans;
    double update = 0;  ///< The step begins with the update from the one before.
    double busy = 0;
    int64_t peak_bytes = 0;
  };

  std::vector<Stage> stages;
  double duration = 0;

  /// Of all the stages' time together.
  double idle_share() const;
};

/// Starts each action as soon as its stage is free and its input has come, which takes `transfer`
/// between stages. `costs` has one entry per partition. A deadlock is an `InputError`.
Timeline simulate(const Schedule& schedule, const std::vector<Cost>& costs,
                  Recompute recompute = Recompute::never, double transfer = 0);

/// What passing a microbatch between two neighbouring partitions takes, in either direction. A
/// stage sends one at a time, while it computes.
struct Hop {
  double latency = 0;
  double sending = 0;
};

/// The same, with a hop from each partition to the next. Hops within a stage are free.
Timeline simulate(const Schedule& schedule, const std::vector<Cost>& costs, Recompute recompute,
                  const std::vector<Hop>& hops);

/// One line of `width` characters per stage, in which time runs to the right.
std::string draw(const Timeline& timeline, int width = 88);

}  // namespace troupe
