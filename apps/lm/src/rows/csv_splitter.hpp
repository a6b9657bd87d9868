#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <csv.h>

namespace troupe::lm {

using Cells = std::vector<std::string>;

/// The separator of a table with one column. A `TextFile` has no NUL, so it never splits a row.
inline constexpr char no_separator = '\0';

struct CsvRow {
  Cells cells;
  /// Whether a cell has spaces and then a quote, as in `a, "b"`. That quote opens nothing.
  bool has_space_before_quote = false;
};

/// Splits text into cells with libcsv. It keeps a quote inside an unquoted cell.
class CsvSplitter {
 public:
  /// Spaces around a cell are part of it, unless the table `is_padded`.
  explicit CsvSplitter(char separator, bool is_padded = false);
  CsvSplitter(const CsvSplitter&) = delete;
  CsvSplitter& operator=(const CsvSplitter&) = delete;
  ~CsvSplitter();

  enum class Progress : uint8_t { unfinished, row_ended, broken_quoting, too_wide };

  /// Consumes `text` up to the end of a row, or all of it.
  Progress consume(std::string_view& text);
  /// The row that has ended.
  CsvRow take_row();

 private:
  bool parse(std::string_view text);
  static void end_cell(void* bytes, size_t size, void* context) noexcept;
  static void end_row(int, void* context) noexcept;

  csv_parser parser_{};
  CsvRow row_;
  bool row_has_ended_ = false;
  bool cell_has_stray_quote_ = false;
};

/// Whether the cells have nothing but white space, or a code fence that ends the table.
bool is_blank_row(const Cells& cells);

/// A header's cell without the spaces and quotes around it.
std::string_view column_name(std::string_view cell);

}  // namespace troupe::lm
