#pragma once

#include "troupe/actors/program.hpp"

namespace troupe::cli {

/// Gives a program of your own the commands of `troupe`: train, plan, eval, generate, tokenize and
/// merge. They know the families that the program registers. This calls `lm::register_models`.
void add_commands(Program& program);

}  // namespace troupe::cli
