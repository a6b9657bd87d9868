#include "cpu/machine/free_memory.hpp"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "cpu/machine/control_groups.hpp"

namespace troupe::cpu {
namespace {

using Path = std::filesystem::path;

/// The file names of cgroup v1 or v2.
struct GroupFiles {
  std::string_view limit, usage, prefix;
};

constexpr GroupFiles groups_v1{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"};
constexpr GroupFiles groups_v2{"memory.max", "memory.current", ""};

/// The bytes left under one cgroup's limit. Its usage includes the page cache, which is subtracted
/// here, because the kernel drops that cache before it kills anything.
int64_t room_in(const Path& group, const GroupFiles& files) {
  const std::optional<int64_t> limit = number_in(group / files.limit);
  if (!limit) return INT64_MAX;
  int64_t used = number_in(group / files.usage).value_or(0);
  for (const char* list : {"active_file", "inactive_file"}) {
    used -= number_in(group / "memory.stat", std::string(files.prefix) + list).value_or(0);
  }
  return *limit - std::clamp<int64_t>(used, 0, *limit);
}

}  // namespace

int64_t free_memory(const Path& root) {
  int64_t bytes = number_in(root / "proc/meminfo", "MemAvailable:").value_or(0) << 10;
  for (const auto& [folder, is_v2] : control_groups(root, "memory")) {
    bytes = std::min(bytes, room_in(folder, is_v2 ? groups_v2 : groups_v1));
  }
  return bytes;
}

}  // namespace troupe::cpu
