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

std::filesystem::path troupe_program();
Process start_troupe(const Words& arguments);

struct Outcome {
  int status = 0;
  std::string out, err;
};

Outcome run_troupe(const Words& arguments);

/// What a command that must succeed prints.
nlohmann::json troupe_json(const Words& arguments);

/// Expects that status, and one line on standard error that has `cause`.
void expect_one_line(const Words& arguments, int status, const std::string& cause);

nlohmann::json read_json(const std::filesystem::path& path);
std::vector<nlohmann::json> read_json_lines(const std::filesystem::path& path);

/// A file or folder under tests/reference.
std::filesystem::path reference(const std::string& name);

/// Merges `changes` into a JSON file; a null removes its key.
void patch_json(const std::filesystem::path& path, const nlohmann::json& changes);

/// A tiny GPT-2 from `transformers`, with tokens.bin and what PyTorch makes of the two.
std::filesystem::path reference_gpt2();

}  // namespace troupe::test
