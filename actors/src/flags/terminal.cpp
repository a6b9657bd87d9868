#include "troupe/actors/terminal.hpp"

#include <cstdlib>
#include <string_view>

#include <unistd.h>

namespace troupe {

bool can_redraw() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string_view(value != nullptr ? value : "");
  };
  return ::isatty(STDERR_FILENO) == 1 && variable("TERM") != "dumb" && variable("NO_COLOR").empty();
}

}  // namespace troupe
