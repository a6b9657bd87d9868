// Reading the rows of a table under its header.

#include <algorithm>
#include <optional>

#include "rows/csv_header.hpp"
#include "rows/readers.hpp"
#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

constexpr std::string_view quoting_remedy =
    "put quotes around the whole cell, and double each quote inside it";

std::string folded_name(std::string_view cell) { return folded(column_name(cell)); }

/// As in |---|:-:|, under the header of a table in Markdown.
bool is_markdown_rule(const Cells& cells) {
  return std::ranges::all_of(cells, [](const std::string& cell) {
    return cell.find_first_not_of("-: ") == std::string::npos;
  });
}

/// A table's header, which makes a `Row` of each row of cells.
class CsvColumns {
 public:
  CsvColumns(const Cells& header, const IsKnownColumn& is_known) : width_(header.size()) {
    for (const std::string& cell : header) names_.emplace_back(column_name(cell));
    while (!names_.empty() && names_.back().empty()) names_.pop_back();
    if (names_.size() > max_row_keys) throw InputError("it has over {} columns", max_row_keys);
    for (const std::string& name : names_) {
      if (is_known(name) && std::ranges::count(folded_names_, folded_name(name)) != 0) {
        throw InputError(
            "the columns are {}, with {} twice; rename one, and choose among them with --columns "
            "question=NAME,answer=NAME",
            list_columns(names_), list_columns({name}));
      }
      if (is_known(name)) known_.push_back(folded_names_.size());
      folded_names_.push_back(folded_name(name));
    }
  }

  /// Tables that were joined with `cat`, or exported a page at a time, repeat their header.
  bool is_repeated_by(const Cells& cells) const {
    if (cells.size() < names_.size()) return false;
    Cells folded;
    for (size_t i = 0; i < names_.size(); ++i) {
      // Most rows end the comparison at their first cell.
      if (cells[i].size() > 1024) return false;
      folded.push_back(folded_name(cells[i]));
      if (std::ranges::count(folded_names_, folded.back()) == 0) return false;
    }
    if (folded == folded_names_) return true;
    if (!std::ranges::is_permutation(folded, folded_names_)) return false;
    throw InputError("it repeats the header {} in another order; give each table its own file",
                     list_columns(names_));
  }

  /// Nothing for a row with no known cell filled in, such as one of totals or with only its number.
  std::optional<Row> make_row(Cells cells) const {
    check_width(cells);
    const auto is_filled = [&](size_t i) { return i < cells.size() && !trim(cells[i]).empty(); };
    if (std::ranges::none_of(known_, is_filled)) return std::nullopt;
    Row row = Row::object();
    for (size_t i = 0; i < std::min(cells.size(), names_.size()); ++i) {
      if (!names_[i].empty()) row.emplace(names_[i], std::move(cells[i]));
    }
    return row;
  }

 private:
  /// A row may leave out its last cells, but a lone cell is a footer or the rest of a broken row.
  void check_width(const Cells& cells) const {
    size_t used = cells.size();
    while (used > names_.size() && trim(cells[used - 1]).empty()) --used;
    if (cells.size() > width_ || used > names_.size()) {
      throw InputError(
          "it has {} cells, but the columns are {}; put quotes around a cell that contains the "
          "separator, or name the extra column in the header",
          cells.size() > width_ ? cells.size() : used, list_columns(names_));
    }
    if (cells.size() == 1 && names_.size() > 1) {
      throw InputError(
          "it has 1 cell, but the columns are {}; put quotes around a cell that contains a line "
          "end, and delete rows that are not data",
          list_columns(names_));
    }
  }

  Cells names_;   // Without the unnamed columns at the end.
  size_t width_;  // With those columns.
  Cells folded_names_;
  std::vector<size_t> known_;  // Indices into `names_`.
};

class CsvRowReader {
 public:
  CsvRowReader(const std::filesystem::path& path, const CsvHeader& header,
               const IsKnownColumn& is_known, const TakeRow& take)
      : path_(path),
        is_known_(is_known),
        take_(take),
        separator_(header.separator),
        splitter_(header.separator, header.is_padded),
        line_(header.line) {
    start_row();
  }

  void consume(std::string_view text) {
    while (!text.empty()) at_place(path_, place_, [&] { consume_row(text); });
  }

  void finish() {
    consume("\n");  // The last line may have no end of its own.
    if (row_bytes_ == 0) return;
    throw InputError("{}, {}: a quote opens a cell and none closes it; {}", path_.string(), place_,
                     quoting_remedy);
  }

 private:
  void consume_row(std::string_view& text) {
    // Files that were joined with `cat` keep their byte-order marks.
    constexpr std::string_view mark = "\uFEFF";
    if (row_bytes_ == 0 && text.starts_with(mark)) text.remove_prefix(mark.size());
    const std::string_view before = text;
    const CsvSplitter::Progress progress = splitter_.consume(text);
    const std::string_view consumed = before.substr(0, before.size() - text.size());
    row_bytes_ += consumed.size();
    line_ += std::ranges::count(consumed, '\n');
    if (progress == CsvSplitter::Progress::broken_quoting) {
      throw InputError("text follows a cell's closing quote on line {}; {}", line_, quoting_remedy);
    }
    if (progress == CsvSplitter::Progress::too_wide) {
      throw InputError("it has over {} columns", max_row_keys);
    }
    if (row_bytes_ > max_record_bytes) {
      throw InputError("it is over {} bytes; look for a quote that is not closed",
                       max_record_bytes);
    }
    if (progress == CsvSplitter::Progress::unfinished) return;
    accept(splitter_.take_row());
    start_row();
  }

  void accept(CsvRow row) {
    if (!columns_) {
      columns_.emplace(row.cells, is_known_);
      return;
    }
    if (is_blank_row(row.cells) || columns_->is_repeated_by(row.cells)) return;
    if (separator_ == '|' && is_markdown_rule(row.cells)) return;
    // Tab-separated files often have no quoting at all, so there such a quote is just text.
    if (row.has_space_before_quote && separator_ != '\t') {
      throw InputError(
          "a cell has a space before its opening quote; remove the space, or, if both are text, {}",
          quoting_remedy);
    }
    if (auto made = columns_->make_row(std::move(row.cells))) take_(std::move(*made), place_);
  }

  void start_row() {
    place_ = fmt::format("line {}", line_);
    row_bytes_ = 0;
  }

  const std::filesystem::path& path_;
  const IsKnownColumn& is_known_;
  const TakeRow& take_;
  char separator_;
  CsvSplitter splitter_;
  std::optional<CsvColumns> columns_;
  int64_t line_;       // Of the next byte.
  std::string place_;  // The line on which the current row starts.
  size_t row_bytes_ = 0;
};

}  // namespace

void read_csv_rows(const std::filesystem::path& path, const IsKnownColumn& is_known,
                   const TakeRow& take) {
  TextFile file(path);
  std::string text = read_table_start(file);
  if (text.empty()) return;
  CsvHeader header;
  try {
    header = find_csv_header(text, is_known);
  } catch (const InputError& error) {
    throw InputError("{}, {}", path.string(), error.what());
  }
  CsvRowReader reader(path, header, is_known, take);
  reader.consume(std::string_view(text).substr(header.offset));
  for (text.clear(); file.read(text); text.clear()) reader.consume(text);
  reader.finish();
}

}  // namespace troupe::lm
