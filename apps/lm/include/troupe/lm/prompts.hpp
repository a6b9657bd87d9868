#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "troupe/lm/columns.hpp"
#include "troupe/lm/text_format.hpp"

namespace troupe::lm {

struct Prompt {
  Ids ids;
  bool is_chat = false;
  std::string record;  ///< What it was made from, as JSON: a row, or a line's text.
};

struct PromptOptions {
  Columns columns;
  bool as_chat = false;               ///< Whether plain text is a user's message.
  std::optional<std::string> system;  ///< For conversations that have none. It implies `as_chat`.
};

/// Calls `take` with each prompt of a file: the records of JSON, CSV or Parquet, without their last
/// answers, or else the lines of a text that are not blank. An `InputError`, of its own or from
/// `take`, names the file and the line.
void read_prompts(const std::filesystem::path& path, const TextFormat& format,
                  const PromptOptions& options, const std::function<void(Prompt)>& take);

}  // namespace troupe::lm
