#pragma once

#include "flags.hpp"

namespace troupe::cli {

void train(const TrainFlags& flags);
void plan(const TrainFlags& flags);

}  // namespace troupe::cli
