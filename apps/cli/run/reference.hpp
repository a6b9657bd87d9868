#pragma once

#include "inputs/recipe.hpp"

namespace troupe::cli {

/// For DPO: gives each pair that the run will meet its log-odds under the model as it is before
/// training. That model has left the nodes when this returns, so it costs the run no memory.
void measure_reference(Cluster& cluster, Recipe& recipe);

}  // namespace troupe::cli
