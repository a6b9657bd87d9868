#pragma once

// These tests run the programs as their users do.

#include <filesystem>
#include <string>

#include <nlohmann/json.hpp>

#include "harness/harness.hpp"

namespace troupe::test {

std::filesystem::path programs_folder();

/// Starts a line such as "troupe node", whose words are split at spaces.
Process launch(const std::string& line);

/// Flags of `troupe train` for steps that take milliseconds.
inline constexpr auto tiny_steps = "--batch 2 --seq 4 --microbatches 2";

/// The whole lines in a --metrics file; 0 if it is missing.
int64_t steps_logged(const std::filesystem::path& metrics);

/// Whether `out` holds the very weights that `troupe train FLAGS` gives on one undisturbed stage.
testing::AssertionResult has_weights_of(const std::filesystem::path& out, const std::string& flags);

}  // namespace troupe::test
