#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// The name that `word` most likely is a slip for; empty if none is near.
std::string nearest_name(std::string_view word, const std::vector<std::string>& names);

}  // namespace troupe
