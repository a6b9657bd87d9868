#pragma once

// Reading users' JSON. Every failure is an `InputError`.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "text/text_file.hpp"
#include "troupe/lm/settings.hpp"

namespace troupe::lm {

inline constexpr int max_json_depth = 32;
inline constexpr int64_t max_settings_bytes = 1 << 20;

/// The keys of the object `member` as they stand in `text`, since a `Json` sorts them.
std::vector<std::string> keys_in_order(std::string_view text, std::string_view member);

/// Returns `work()`, and puts `place` before the message of any `InputError`.
decltype(auto) within(std::string_view place, const auto& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError("{}: {}", place, error.what());
  }
}

Json read_object(const std::filesystem::path& path, int64_t max_bytes = max_settings_bytes);

}  // namespace troupe::lm
