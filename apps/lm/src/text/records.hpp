#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "troupe/lm/text_format.hpp"

namespace troupe::lm {

/// The most for a line of JSON Lines, and for a stretch of text that cannot be cut.
inline constexpr size_t max_line_bytes = 16 << 20;

struct Record {
  Ids ids;
  /// Each id where the loss covers it, and otherwise `ignore_index`. Empty for plain text.
  Ids labels;
  bool is_conversation = false;
};

/// Calls `take` for each record of a JSON Lines file. An `InputError` names the file and the line.
void read_records(const std::filesystem::path& path, const TextFormat& format,
                  const std::function<void(const Record&)>& take);

/// Calls `take` with a text file's ids, a piece at a time. They are those of the text as a whole.
void read_document(const std::filesystem::path& path, const Tokenizer& tokenizer,
                   const std::function<void(const Ids&)>& take);

}  // namespace troupe::lm
