#pragma once

#include "flags/flags.hpp"
#include "inputs/recipe.hpp"

namespace troupe::cli {

/// `flags`, with each flag that was not given taken from the run that they resume.
TrainFlags completed(TrainFlags flags);

/// Checks --out, and returns the options for the checkpoints there. Without --out, there are none.
CheckpointOptions prepare_checkpoints(const TrainFlags& flags, const Recipe& recipe);

}  // namespace troupe::cli
