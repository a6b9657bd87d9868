#pragma once

// Flags as TOML. A key is a flag's name without its dashes.

#include <filesystem>
#include <string>

#include "flags/spec.hpp"

namespace troupe {

/// Sets the value of each flag that the file names. Any fault in it is an `InputError`.
/// Returns the flags that the file gives.
std::vector<const FlagSpec*> read_settings(const std::filesystem::path& path, CommandSpec& command);

/// The line that gives `flag` its present value.
std::string setting_line(const FlagSpec& flag);

}  // namespace troupe
