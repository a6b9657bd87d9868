#pragma once

// In the diagrams, time runs to the right and a digit is a microbatch. F is a forward pass, B a
// backward, I an input gradient and W a weight gradient.

#include <array>
#include <vector>

#include "troupe/pipeline/schedule.hpp"

namespace troupe::schedules {

/// Writes a schedule as a sequence of kinds and partitions, and numbers the microbatches itself.
/// Actions beyond the last microbatch are left out. That cannot cause a deadlock, so a pattern that
/// needs a round number of microbatches serves for any number.
class Builder {
 public:
  Builder(int stages, int microbatches, std::vector<int> placement);
  /// With partition i on stage i.
  Builder(int stages, int microbatches);

  void forward(int partition) { add(Action::Kind::forward, partition); }
  void backward(int partition) { add(Action::Kind::backward, partition); }
  void input_gradient(int partition) { add(Action::Kind::input_gradient, partition); }
  void weight_gradient(int partition) { add(Action::Kind::weight_gradient, partition); }

  Schedule finish() && { return std::move(schedule_); }

 private:
  void add(Action::Kind kind, int partition);

  int microbatches_;
  Schedule schedule_;
  std::vector<std::array<int, 4>> next_;  // The next microbatch, by partition and kind.
};

/// Partition i on stage i % stages.
std::vector<int> round_robin(int stages, int chunks);

/// Every forward pass, or every backward pass, of a pipeline that is already placed.
Schedule forward_only(const std::vector<int>& placement, int stages, int microbatches);
Schedule backward_only(const std::vector<int>& placement, int stages, int microbatches);

}  // namespace troupe::schedules
