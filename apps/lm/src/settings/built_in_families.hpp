#pragma once

#include "troupe/lm/common_blocks.hpp"

namespace troupe::lm::families {

// Each file in families/ defines a function of its own name. The build lists those in this macro.
using Definition = Family();
Definition TROUPE_FAMILIES;

}  // namespace troupe::lm::families
