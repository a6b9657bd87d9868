#include "cpu/free_memory.hpp"

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

namespace troupe::cpu {
namespace {

using Path = std::filesystem::path;

/// The number in the file that follows the word `key`; without a key, the number that the file
/// begins with.
std::optional<int64_t> number_in(const Path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// The file names of cgroup v1 or v2.
struct GroupFiles {
  std::string_view mount, limit, usage, prefix;
};

constexpr GroupFiles groups_v1{"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                               "memory.usage_in_bytes", "total_"};
constexpr GroupFiles groups_v2{"sys/fs/cgroup", "memory.max", "memory.current", ""};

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
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const bool is_v2 = line.starts_with("0::");
    if (!is_v2 && line.find(":memory:") == std::string::npos) continue;
    // Checks each cgroup from the root down. A container sees its own group as the root, and the
    // folders below may not exist.
    const GroupFiles& files = is_v2 ? groups_v2 : groups_v1;
    Path group = root / files.mount;
    bytes = std::min(bytes, room_in(group, files));
    for (const Path& name : Path(line.substr(line.find('/') + 1))) {
      bytes = std::min(bytes, room_in(group /= name, files));
    }
  }
  return bytes;
}

}  // namespace troupe::cpu
