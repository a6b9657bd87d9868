#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace troupe::cpu {

/// The number in the file that follows the word `key`; without a key, the number that the file
/// begins with.
std::optional<int64_t> number_in(const std::filesystem::path& path, std::string_view key = "");

struct ControlGroup {
  std::filesystem::path folder;
  bool is_v2 = false;
};

/// This process's groups for `controller`, and all above them, under the file system at `root`. A
/// container sees its own group as the top one, so some of the folders may not exist.
std::vector<ControlGroup> control_groups(const std::filesystem::path& root,
                                         std::string_view controller);

}  // namespace troupe::cpu
