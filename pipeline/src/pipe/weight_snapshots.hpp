#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "driver/supervisor.hpp"

namespace troupe::pipeline {

/// The weights that a pipe has handed out. Each stays on its stage until it is read, or until it is
/// about to change; then the driver takes a copy, if the caller still holds it.
class WeightSnapshots {
 public:
  explicit WeightSnapshots(const std::shared_ptr<Supervisor>& pipe)
      : pipe_(pipe), uncopied_(pipe->job().inventory.size()) {}

  Weights take();
  void before_step();
  void before_load(const Weights& loaded);

 private:
  struct Snapshot;
  struct Reader;

  void copy_out(const std::function<bool(const TensorInfo&, const Snapshot&)>& will_change);

  std::weak_ptr<Supervisor> pipe_;
  std::vector<std::weak_ptr<Snapshot>> uncopied_;  // In the inventory's order.
};

}  // namespace troupe::pipeline
