#pragma once

// The reader of each format, behind `read_rows`.

#include "rows/rows.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {

/// Returns `work()`, and puts "PATH, PLACE: " before the message of any `InputError`.
decltype(auto) at_place(const std::filesystem::path& path, std::string_view place,
                        const auto& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError("{}, {}: {}", path.string(), place, error.what());
  }
}

/// Opens and closes a block of code in Markdown, and so comes with records copied from a chat.
inline constexpr std::string_view code_fence = "```";

/// Where a text starts in its file.
struct TextPosition {
  int64_t line = 1;
  size_t column = 1;  ///< In bytes.
};

/// As `parse_row_value`. A syntax error gives its position in the file, but leaves out the line if
/// that is `named_line`, which the caller's own message has.
Row parse_row_value(std::string_view text, TextPosition start, int64_t named_line);

/// Whether the start of a file is JSON, and not prose that happens to open with a bracket.
bool starts_as_json(std::string_view start);

void read_json_rows(const std::filesystem::path& path, const IsKnownColumn& is_known,
                    const TakeRow& take);

void read_csv_rows(const std::filesystem::path& path, const IsKnownColumn& is_known,
                   const TakeRow& take);

/// The `duckdb` beside this program, or else the bare name, which stands for the one on PATH.
std::filesystem::path duckdb_program();

void read_parquet_rows(const std::filesystem::path& path, const std::filesystem::path& duckdb,
                       const IsKnownColumn& is_known, const TakeRow& take);

}  // namespace troupe::lm
