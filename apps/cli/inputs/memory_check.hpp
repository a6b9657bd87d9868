#pragma once

#include <string>
#include <vector>

#include "inputs/recipe.hpp"

namespace troupe::cli {

/// A line for each machine or GPU that the run is estimated not to fit, with what would help.
std::vector<std::string> memory_warnings(const TrainFlags& flags, const Recipe& recipe,
                                         Cluster& cluster);

}  // namespace troupe::cli
