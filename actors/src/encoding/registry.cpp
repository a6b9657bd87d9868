#include "troupe/actors/registry.hpp"

#include <set>

namespace troupe {
namespace {

struct Names {
  std::mutex mutex;
  std::set<std::string> all;
};

Names& names() {
  static Names instance;
  return instance;
}

}  // namespace

std::vector<std::string> registered_names() {
  const std::scoped_lock lock(names().mutex);
  return {names().all.begin(), names().all.end()};
}

void announce_name(std::string_view kind, std::string_view name) {
  const std::scoped_lock lock(names().mutex);
  names().all.insert(fmt::format("{} '{}'", kind, name));
}

}  // namespace troupe
