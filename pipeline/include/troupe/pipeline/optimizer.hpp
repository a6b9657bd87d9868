#pragma once

#include <string>

#include "troupe/actors/optimizer_spec.hpp"

namespace troupe {

/// Parameters that have a rule of their own.
struct ParameterGroup {
  std::string pattern;  ///< Of names, with the shell's wildcards: "*.bias".
  OptimizerSpec optimizer;

  TROUPE_FIELDS(pattern, optimizer)
};

}  // namespace troupe
