#pragma once

#include <filesystem>
#include <vector>

namespace troupe::cpu {

/// `available_cores`, for a process that may run on the `allowed` processors, as the file system at
/// `root` describes them.
int cores_among(const std::filesystem::path& root, const std::vector<int>& allowed);

}  // namespace troupe::cpu
