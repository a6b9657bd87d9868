#include "handshake.hpp"

#include <algorithm>

namespace troupe::actors {

std::string refusal(const Hello& hello, const std::vector<std::string>& names) {
  if (hello.protocol != protocol_version) {
    return fmt::format("it speaks protocol {} and this program {}; run one version everywhere",
                       protocol_version, hello.protocol);
  }
  const auto [ours, theirs] = std::ranges::mismatch(names, hello.names);
  if (ours == names.end() && theirs == hello.names.end()) return "";
  const bool extra = theirs == hello.names.end() || (ours != names.end() && *ours < *theirs);
  return fmt::format("it runs a different program, which {} the {}", extra ? "also has" : "lacks",
                     extra ? *ours : *theirs);
}

}  // namespace troupe::actors
