#include "rows/csv_splitter.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "rows/readers.hpp"
#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

constexpr unsigned char lenient_csv = CSV_REPALL_NL;
constexpr unsigned char strict_csv = lenient_csv | CSV_STRICT;

/// As wide as a sheet of Excel, which may write a separator for each of its empty columns.
constexpr size_t max_csv_cells = 16384;

}  // namespace

CsvSplitter::CsvSplitter(char separator, bool is_padded) {
  csv_init(&parser_, strict_csv);
  csv_set_delim(&parser_, separator);
  csv_set_space_func(&parser_, [](unsigned char) { return 0; });
  if (is_padded) csv_set_space_func(&parser_, [](unsigned char c) { return c == ' ' ? 1 : 0; });
  csv_set_blk_size(&parser_, 1 << 14);
}

CsvSplitter::~CsvSplitter() { csv_free(&parser_); }

CsvSplitter::Progress CsvSplitter::consume(std::string_view& text) {
  while (!text.empty() && !row_has_ended_) {
    // libcsv cannot pause, so it gets no more than a line at a time.
    const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    if (!parse(line)) return Progress::broken_quoting;
    if (row_.cells.size() > max_csv_cells) return Progress::too_wide;
    text.remove_prefix(line.size());
  }
  return row_has_ended_ ? Progress::row_ended : Progress::unfinished;
}

CsvRow CsvSplitter::take_row() {
  row_has_ended_ = false;
  return std::exchange(row_, {});
}

// Strict libcsv stops at two things: text after a closing quote, which is an error here too, and a
// quote inside an unquoted cell, as in 5" nail, which is let through.
bool CsvSplitter::parse(std::string_view text) {
  while (true) {
    text.remove_prefix(csv_parse(&parser_, text.data(), text.size(), end_cell, end_row, this));
    if (text.empty()) return true;
    if (csv_error(&parser_) != CSV_EPARSE) throw std::bad_alloc();
    if (text.front() != '"') return false;
    cell_has_stray_quote_ = true;
    csv_set_opts(&parser_, lenient_csv);
    text.remove_prefix(csv_parse(&parser_, text.data(), 1, end_cell, end_row, this));
    csv_set_opts(&parser_, strict_csv);
  }
}

void CsvSplitter::end_cell(void* bytes, size_t size, void* context) noexcept {
  auto& self = *static_cast<CsvSplitter*>(context);
  const std::string_view cell(static_cast<const char*>(bytes), size);
  if (std::exchange(self.cell_has_stray_quote_, false) && trim_left(cell).starts_with('"')) {
    self.row_.has_space_before_quote = true;
  }
  self.row_.cells.emplace_back(cell);
}

void CsvSplitter::end_row(int, void* context) noexcept {
  static_cast<CsvSplitter*>(context)->row_has_ended_ = true;
}

bool is_blank_row(const Cells& cells) {
  if (cells.size() == 1 && trim(cells.front()) == code_fence) return true;
  return std::ranges::all_of(cells, [](const std::string& cell) { return trim(cell).empty(); });
}

std::string_view column_name(std::string_view cell) {
  cell = trim(cell);
  const bool is_quoted = cell.size() >= 2 && cell.starts_with('"') && cell.ends_with('"');
  return is_quoted ? trim(cell.substr(1, cell.size() - 2)) : cell;
}

}  // namespace troupe::lm
