#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "troupe/actors/address.hpp"

namespace troupe {

/// The addresses in a file that has one on each line, without repeats. `#` starts a comment. Throws
/// an `InputError` that names the line.
std::vector<HostPort> read_nodes_file(const std::filesystem::path& path);

/// Reads the file a few times a second, since a network file system reports no changes. Calls
/// `on_list` when it lists other nodes than before, at first than `known`, and `on_problem` once
/// for each way in which it cannot be read.
std::jthread watch_nodes_file(std::filesystem::path path, std::vector<HostPort> known,
                              std::function<void(const std::vector<HostPort>&)> on_list,
                              std::function<void(const std::string&)> on_problem);

}  // namespace troupe
