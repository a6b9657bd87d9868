#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/program.hpp"
#include "troupe/lm/corpus.hpp"

namespace troupe::cli {

/// How a command makes tokens of text and of conversations.
struct ChatFlags {
  std::string chat_template;
  /// As "2025-03-01T09:30:00", or "none". By default it is now.
  std::optional<std::string> chat_date;
  bool byte_tokens = false;

  void add_to(Command& command);
  /// Throws an `InputError` for a model that lacks its tokenizer, unless bytes are asked for.
  void check_tokenizer(bool is_lacking, int64_t vocabulary) const;
  /// `format`, with the template and the date from these flags.
  lm::TextFormat applied_to(lm::TextFormat format) const;
};

/// The present local time, as --chat-date takes it.
std::string current_chat_date();

/// What a command reads, and how.
struct DataFlags : ChatFlags {
  std::vector<std::filesystem::path> paths;
  lm::Columns columns;
  bool join_text = false;
  bool no_detect = false;

  void add_to(Command& command);
  lm::DataOptions options(int64_t vocabulary, std::function<lm::TextFormat()> format,
                          lm::DataOptions::Split split = lm::DataOptions::Split::train) const;
};

}  // namespace troupe::cli
