#pragma once

#include "flags/flags.hpp"
#include "inputs/recipe.hpp"
#include "run/save_flags.hpp"

namespace troupe::cli {

/// `flags`, with each flag that was not given taken from the run that they resume.
TrainFlags completed(TrainFlags flags);

/// The checkpoint that `flags` resume, if any.
std::optional<CheckpointSummary> resumed_checkpoint(const TrainFlags& flags);

/// Checks --out, and returns the options for the checkpoints there. Without --out, there are none.
CheckpointOptions prepare_checkpoints(const TrainFlags& flags, const SaveFlags& saving,
                                      const Recipe& recipe);

}  // namespace troupe::cli
