#pragma once

#include "flags.hpp"
#include "recipe.hpp"

namespace troupe::cli {

/// `flags`, with those that decide the rounding taken from the run that they resume, unless given.
TrainFlags with_resumed_rounding(TrainFlags flags);

/// Checks --out, and says what the pipe is to keep there. Without --out, nothing.
CheckpointOptions prepare_checkpoints(const TrainFlags& flags, const Recipe& recipe);

}  // namespace troupe::cli
