#pragma once

#include "core/capture.hpp"
#include "core/guards.hpp"

namespace troupe {

/// Watches the two runs of a function that is being compiled, for what no replay could repeat:
/// leaving a tensor in a variable, say, or acting on whether a branch gave a gradient.
class SideEffects {
 public:
  /// Call these within each run. By `begin_run`, the results of the run before must be dropped.
  void begin_run();
  void end_run();

  /// Whether the function must be called directly instead. Throws if that is too late, because the
  /// runs have overwritten a variable whose value the function needs.
  bool rule_out_replays() const;

 private:
  void inspect_warm_up();

  Guards* guards_ = nullptr;  // The graph's guards.
  StorageSet made_;           // The storages that the warm-up made.
  bool has_branches_ = false;
  bool stores_tensors_ = false;
  bool has_lost_state_ = false;
  bool is_inexact_ = false;
};

}  // namespace troupe
