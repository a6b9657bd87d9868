#pragma once

#include <cstdint>
#include <filesystem>

namespace troupe::cpu {

/// The bytes that this process may still take: the machine's available memory, or less where one of
/// its control groups has a limit, as in a container. `root` holds /proc and /sys.
int64_t free_memory(const std::filesystem::path& root = "/");

}  // namespace troupe::cpu
