#pragma once

#include "cluster/launcher.hpp"
#include "troupe/actors/rpc/group.hpp"

namespace troupe::rpc {

/// This process's place among the workers.
struct Placement {
  int rank = 0;  ///< `Enlist::any_rank` for an extra worker.
  int world_size = 1;
  HostPort rendezvous;
  bool starts_others = false;
};

/// Takes each setting from `options`, or else from the launcher's variables. Throws an
/// `InputError`.
Placement find_placement(const Options& options, const Environment& environment);

}  // namespace troupe::rpc
