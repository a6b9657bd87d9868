#pragma once

// Finding a table's header and separator, from the start of its file.

#include "rows/csv_splitter.hpp"
#include "rows/rows.hpp"
#include "text/text_file.hpp"

namespace troupe::lm {

struct CsvHeader {
  size_t offset = 0;  ///< Of the header's row, in bytes.
  int64_t line = 1;
  char separator = ',';
  /// Whether a space follows each of the header's separators. Spaces around cells are then layout.
  bool is_padded = false;
};

/// As much of `file` as the functions below look at.
std::string read_table_start(TextFile& file);

/// Throws an `InputError` that starts with "line N: " if no row is clearly the header.
CsvHeader find_csv_header(std::string_view start, const IsKnownColumn& is_known);

/// Whether a file that is not named as a table is one, and not prose with a few commas.
bool starts_as_table(std::string_view start, const IsKnownColumn& is_known);

/// The first few of `cells`, quoted, for a message.
std::string list_columns(const Cells& cells);

}  // namespace troupe::lm
