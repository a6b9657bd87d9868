#include "link/handshake.hpp"

#include <algorithm>

namespace troupe::actors {

std::string refusal(const std::vector<std::string>& names,
                    const std::vector<std::string>& diallers) {
  const auto [ours, theirs] = std::ranges::mismatch(names, diallers);
  if (ours == names.end() && theirs == diallers.end()) return "";
  const bool extra = theirs == diallers.end() || (ours != names.end() && *ours < *theirs);
  return fmt::format("it runs a different program, which {} the {}", extra ? "also has" : "lacks",
                     extra ? *ours : *theirs);
}

}  // namespace troupe::actors
