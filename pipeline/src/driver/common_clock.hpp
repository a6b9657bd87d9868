#pragma once

#include <vector>

#include "driver/coordinator.hpp"

namespace troupe::pipeline {

/// Translates the stages' times into the driver's. Clocks drift, so it compares them now and then.
class CommonClock {
 public:
  /// `profiles` are by stage. It may ask the stages, so nothing else may be awaited.
  void translate(Coordinator& coordinator, std::vector<StageProfile>& profiles);

 private:
  void compare(Coordinator& coordinator);

  std::vector<double> leads_;  // How far each stage's clock is ahead.
  double compared_ = 0;
};

}  // namespace troupe::pipeline
