#pragma once

#include "flags/flags.hpp"
#include "inputs/recipe.hpp"

namespace troupe::cli {

/// `flags`, with what they leave open taken from the run that they resume.
TrainFlags completed(TrainFlags flags);

/// Checks --out, and says what the pipe is to keep there. Without --out, nothing.
CheckpointOptions prepare_checkpoints(const TrainFlags& flags, const Recipe& recipe);

}  // namespace troupe::cli
