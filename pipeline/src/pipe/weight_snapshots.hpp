#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "pipe/driver_client.hpp"

namespace troupe::pipeline {

/// The weights that a pipe has handed out. Each stays on its stage until it is read, or until it is
/// about to change; then the driver takes a copy, if the caller still holds it.
class WeightSnapshots {
 public:
  explicit WeightSnapshots(const std::shared_ptr<DriverClient>& pipe)
      : pipe_(pipe), uncopied_(pipe->spec().job.inventory.size()) {}

  Weights take();
  void before_step();
  /// Checks that `loaded` fits the model. Returns those of its tensors that are not simply the
  /// stages' present values.
  Weights before_load(const Weights& loaded);

 private:
  struct Snapshot;
  struct Reader;

  void copy_sources_of(const Weights& changed);
  void copy_out(const std::function<bool(const TensorInfo&)>& will_change);

  std::weak_ptr<DriverClient> pipe_;
  std::vector<std::weak_ptr<Snapshot>> uncopied_;  // In the inventory's order.
};

}  // namespace troupe::pipeline
