#pragma once

#include <string>
#include <vector>

#include "inputs/recipe.hpp"

namespace troupe::cli {

/// Whether all the stages take their memory from this machine's own.
bool shares_this_machine(const Recipe& recipe);

/// Unless the flags say, the least recomputation with which the run is estimated to fit `stages`,
/// or else what comes closest. Stages that share this machine have its free memory between them.
Recompute choose_recompute(const TrainFlags& flags, const Recipe& recipe,
                           const std::vector<Capacity>& stages);

/// Whether stages that share this machine leave room for the backups that the driver would hold.
bool has_room_for_backups(const Recipe& recipe);

/// A line for each machine or GPU that the run is estimated not to fit, with what would help.
std::vector<std::string> memory_warnings(const Recipe& recipe, const Cluster& cluster,
                                         const std::vector<Capacity>& stages);

}  // namespace troupe::cli
