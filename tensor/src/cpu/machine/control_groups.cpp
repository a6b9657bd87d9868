#include "cpu/machine/control_groups.hpp"

#include <fstream>
#include <string>

#include <fmt/format.h>

namespace troupe::cpu {

std::optional<int64_t> number_in(const std::filesystem::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

std::vector<ControlGroup> control_groups(const std::filesystem::path& root,
                                         std::string_view controller) {
  std::vector<ControlGroup> groups;
  std::ifstream memberships(root / "proc/self/cgroup");
  // A line is "0::/path" in version 2, and like "4:cpu,cpuacct:/path" in version 1.
  for (std::string line; std::getline(memberships, line);) {
    const bool is_v2 = line.starts_with("0::");
    const size_t names = line.find(':') + 1;
    const std::string listed =
        fmt::format(",{},", line.substr(names, line.find(':', names) - names));
    if (!is_v2 && listed.find(fmt::format(",{},", controller)) == std::string::npos) continue;
    std::filesystem::path folder = root / "sys/fs/cgroup" / (is_v2 ? "" : controller);
    groups.push_back({folder, is_v2});
    for (const auto& name : std::filesystem::path(line.substr(line.find('/') + 1))) {
      groups.push_back({folder /= name, is_v2});
    }
  }
  return groups;
}

}  // namespace troupe::cpu
