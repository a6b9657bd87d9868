#pragma once

#include "troupe/actors/program.hpp"

namespace troupe::bench {

/// Adds `bench rpc`, and registers the functions that it calls.
void add_command(Program& program);

}  // namespace troupe::bench
