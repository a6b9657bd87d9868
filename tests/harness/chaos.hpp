#pragma once

// What the chaos tests on loopback and between hosts have in common.

#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>

namespace troupe::test {

inline int64_t number_from_environment(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : otherwise;
}

inline int64_t occurrences(const std::string& text, std::string_view part) {
  int64_t count = 0;
  for (size_t at = 0; (at = text.find(part, at)) != std::string::npos; ++at) ++count;
  return count;
}

/// Whether the run whose --out is `out` has begun a checkpoint's tensors, and not finished them.
inline bool is_writing_tensors(const std::filesystem::path& out) {
  std::error_code gone;
  for (const auto& draft : std::filesystem::directory_iterator(out / "checkpoints")) {
    if (draft.path().extension() != ".part") continue;
    for (const auto& file : std::filesystem::directory_iterator(draft, gone)) {
      if (file.path().filename().string().starts_with("tensors.bin.")) return true;
    }
  }
  return false;
}

}  // namespace troupe::test
