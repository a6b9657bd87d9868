#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "harness/harness.hpp"

namespace troupe::test {

using Words = std::vector<std::string>;

/// `line` split at spaces, and then `more` as they are.
Words words(const std::string& line, const Words& more = {});

Process start_troupe(const Words& arguments);

struct Outcome {
  int status = 0;
  std::string out, err;
};

Outcome run_troupe(const Words& arguments);

std::vector<nlohmann::json> read_json_lines(const std::filesystem::path& path);

/// A tiny GPT-2 from `transformers`, with tokens.bin and what PyTorch makes of the two.
std::filesystem::path reference_gpt2();

}  // namespace troupe::test
