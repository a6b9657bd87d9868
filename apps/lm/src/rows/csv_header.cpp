#include "rows/csv_header.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <span>

#include "text/unicode.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

constexpr size_t table_start_bytes = 1 << 18;
/// How many rows that are not blank are searched for the header.
constexpr size_t sampled_rows = 24;

/// A row near the start of the file, before the separator is known.
struct SampledRow {
  CsvHeader header;               ///< With the separator that makes the best header of this row.
  size_t known = 0;               ///< How many of that header's cells are known columns.
  size_t named = 0;               ///< How many of its cells are not blank.
  std::map<char, Cells> splits;   ///< By separator. Empty where the quoting is broken.
  std::map<char, size_t> widths;  ///< By separator, with `a, "b, c"` as two cells.

  const Cells& cells() const { return splits.at(header.separator); }
  size_t width(char separator) const { return widths.at(separator); }
};

using SampledRows = std::span<const SampledRow>;

size_t count_named(const Cells& cells) {
  return std::ranges::count_if(cells, [](const std::string& cell) { return !trim(cell).empty(); });
}

/// Splits the first row of `text` by each of `separators`, and consumes it.
SampledRow sample_row(std::string_view& text, std::string_view separators,
                      const IsKnownColumn& is_known) {
  SampledRow row{.header = {.separator = separators.front()}};
  size_t length = text.find('\n') + 1;
  const auto split = [&](char separator, bool is_padded) {
    CsvSplitter splitter(separator, is_padded);
    std::string_view rest = text;
    if (splitter.consume(rest) != CsvSplitter::Progress::row_ended) return CsvRow();
    // Only the right separator sees that a cell is quoted, and so follows it over its line ends.
    length = std::max(length, text.size() - rest.size());
    return splitter.take_row();
  };
  for (const char separator : separators) {
    const auto [cells, has_space_before_quote] = split(separator, false);
    row.splits[separator] = cells;
    row.widths[separator] = (has_space_before_quote ? split(separator, true).cells : cells).size();
    const size_t known = std::ranges::count_if(
        cells, [&](const std::string& cell) { return is_known(column_name(cell)); });
    const size_t named = count_named(cells);
    if (std::tie(known, named) <= std::tie(row.known, row.named)) continue;
    row.header.separator = separator;
    row.known = known;
    row.named = named;
  }
  text.remove_prefix(length);
  return row;
}

/// The separator that Excel's line `sep=;` declares.
std::optional<char> declared_separator(std::string_view start) {
  const std::string_view line = start.substr(0, start.find('\n'));
  const size_t quotes = line.starts_with('"') ? 1 : 0;
  const std::string_view setting = line.substr(quotes);
  if (setting.size() < 5 || (!setting.starts_with("sep=") && !setting.starts_with("SEP="))) {
    return std::nullopt;
  }
  // libcsv splits at one byte, which would cut a longer character in two.
  if (first_character(setting.substr(4)).bytes != 1) return std::nullopt;
  return setting[4];
}

std::vector<SampledRow> sample_rows(std::string_view start, const IsKnownColumn& is_known) {
  const std::string whole_lines = start.size() < table_start_bytes
                                      ? std::string(start) + '\n'
                                      : std::string(start.substr(0, start.rfind('\n') + 1));
  const std::optional<char> declared = declared_separator(start);
  const std::string separators = declared ? std::string{*declared} : ",;\t|";
  std::string_view text = whole_lines;
  if (declared) text.remove_prefix(text.find('\n') + 1);

  std::vector<SampledRow> rows;
  while (!text.empty() && rows.size() < sampled_rows) {
    const std::string_view line = text.substr(0, text.find('\n') + 1);
    if (line.find_first_not_of(separators + " \"`\n") == std::string_view::npos &&
        std::ranges::count(line, '"') % 2 == 0) {
      text.remove_prefix(line.size());
      continue;
    }
    const size_t offset = whole_lines.size() - text.size();
    SampledRow& row = rows.emplace_back(sample_row(text, separators, is_known));
    row.header.offset = offset;
    row.header.line = 1 + std::ranges::count(start.substr(0, offset), '\n');
  }
  return rows;
}

/// Whether the cells could be the names of columns, as sentences could not.
bool reads_as_names(const Cells& cells) {
  return std::ranges::all_of(cells, [](const std::string& cell) {
    return cell.size() <= 64 && !cell.ends_with('.') && !cell.ends_with('!');
  });
}

/// People put a space after a comma, and programs that write tables do not.
bool is_spaced_as_prose(const Cells& cells) {
  return std::ranges::any_of(cells, [](const std::string& cell) { return cell.starts_with(' '); });
}

/// How many of the rows after the first are as wide as the first.
size_t count_aligned(SampledRows rows) {
  const char separator = rows.front().header.separator;
  return std::ranges::count_if(rows.subspan(1), [&](const SampledRow& row) {
    return row.width(separator) == rows.front().width(separator);
  });
}

/// Whether the first row has several names, and the rows after it fit those columns.
bool heads_a_table(SampledRows rows) {
  const SampledRow& first = rows.front();
  if (first.named < 2 || rows.size() < 2) return false;
  const size_t aligned = count_aligned(rows);
  const size_t others = rows.size() - 1;
  if (is_spaced_as_prose(first.cells())) {
    return first.known >= 2 && reads_as_names(first.cells()) && aligned == others;
  }
  // A table with some broken rows is still a table, so that those rows get an error.
  if (first.known >= 2) return 2 * aligned >= others;
  return reads_as_names(first.cells()) && 4 * aligned >= 3 * others;
}

/// The rows from the first one that has a known column. One known word proves little: it may be a
/// title such as "Text" above the header, or a label below a header whose names are unknown.
SampledRows skip_titles(SampledRows rows) {
  const auto found =
      std::ranges::find_if(rows, [](const SampledRow& row) { return row.known > 0; });
  const SampledRows table(found, rows.end());
  if (table.empty() || found->known >= 2) return table;
  if (found != rows.begin() && found->named >= 2 &&
      count_named(std::prev(found)->splits.at(found->header.separator)) >= found->named) {
    return {};
  }
  for (SampledRows later = table.subspan(1); !later.empty(); later = later.subspan(1)) {
    const bool is_stronger = found->named == 1 || later.front().known >= 2;
    if (is_stronger && later.front().known > 0 && heads_a_table(later)) return later;
  }
  // A lone word above a table whose names are unknown is that table's title.
  const bool is_title = found->named == 1 && table.size() > 1 && heads_a_table(table.subspan(1));
  return is_title ? SampledRows() : table;
}

[[noreturn]] void fail_without_header(SampledRows rows) {
  if (rows.empty()) throw InputError("line 1: the table has no header; name its columns there");
  // The columns to show are those below any titles.
  const auto wide =
      std::ranges::find_if(rows, [](const SampledRow& row) { return row.named >= 2; });
  if (wide != rows.end() && heads_a_table({wide, rows.end()})) rows = {wide, rows.end()};
  if (rows.front().cells().empty()) {
    throw InputError("line {}: the header's quoting is broken", rows.front().header.line);
  }
  throw InputError(
      "line {}: the columns are {}, and none is one that records are made from; add a header such "
      "as question,answer, or name the columns with --columns question=NAME,answer=NAME",
      rows.front().header.line, list_columns(rows.front().cells()));
}

}  // namespace

std::string read_table_start(TextFile& file) {
  std::string start;
  while (start.size() < table_start_bytes && file.read(start)) {
  }
  return start;
}

CsvHeader find_csv_header(std::string_view start, const IsKnownColumn& is_known) {
  const std::vector<SampledRow> rows = sample_rows(start, is_known);
  const SampledRows table = skip_titles(rows);
  if (table.empty()) fail_without_header(rows);
  const SampledRow& found = table.front();
  CsvHeader header = found.header;
  for (const SampledRow& above : SampledRows(rows).first(rows.size() - table.size())) {
    if (above.known == 0 || above.named < found.named) continue;
    if (above.header.separator != header.separator) continue;
    throw InputError(
        "line {}: the header could be this row, {}, or line {}, {}; delete the rows above the "
        "header, or move the row that only looks like one to the end",
        above.header.line, list_columns(above.cells()), header.line, list_columns(found.cells()));
  }
  if (found.cells().size() == 1) header.separator = no_separator;
  header.is_padded =
      found.named > 1 &&
      std::ranges::all_of(std::span(found.cells()).subspan(1), [](const std::string& cell) {
        return cell.empty() || cell.starts_with(' ');
      });
  return header;
}

bool starts_as_table(std::string_view start, const IsKnownColumn& is_known) {
  constexpr size_t most_titles = 4;  // A table further down is part of a document.
  const std::vector<SampledRow> rows = sample_rows(start, is_known);
  const SampledRows table = skip_titles(rows);
  if (table.empty() || rows.size() - table.size() > most_titles) return false;
  const bool is_markdown = start[table.front().header.offset] == '|';
  return !is_markdown && heads_a_table(table);
}

std::string list_columns(const Cells& cells) {
  constexpr size_t most = 12;
  std::string list;
  for (const std::string& cell : std::span(cells).first(std::min(cells.size(), most))) {
    const std::string_view name = column_name(cell);
    const size_t shown = character_start(name, std::min<size_t>(name.size(), 40));
    list += fmt::format("{}\"{}\"", list.empty() ? "" : ", ", printable(name.substr(0, shown)));
  }
  return cells.size() > most ? fmt::format("{} and {} more", list, cells.size() - most) : list;
}

}  // namespace troupe::lm
