#include "rows/rows.hpp"

#include <array>

#include "rows/csv_header.hpp"
#include "rows/file_names.hpp"
#include "rows/readers.hpp"
#include "text/text_file.hpp"

namespace troupe::lm {
namespace {

/// "PAR1" alone could begin prose. In Parquet, a Thrift header follows it, and it ends the file
/// too.
bool has_parquet_magic(const InputFile& file) {
  return file.size() > 8 && file.read(0, 4) == "PAR1" &&
         (file.read(4, 1) == "\x15" || file.read(file.size() - 4, 4) == "PAR1");
}

}  // namespace

std::string_view to_string(FileFormat format) {
  static constexpr std::array names{"text", "token ids", "JSON", "CSV", "Parquet"};
  return names.at(static_cast<size_t>(format));
}

FileFormat format_of(const std::filesystem::path& path, const IsKnownColumn& is_known) {
  const InputFile stored(path);
  refuse_unreadable_table(path);
  const FileFormat named = format_by_name(path);
  if (named == FileFormat::ids) {
    if (without_compression(path) == path) return named;
    throw InputError("{} is compressed, but token ids are used where they lie; unpack it first",
                     path.string());
  }
  if (has_parquet_magic(stored)) return FileFormat::parquet;

  TextFile file(path);
  if (named == FileFormat::json) return named;
  const std::string start = read_table_start(file);
  if (starts_as_json(start)) return FileFormat::json;
  if (named == FileFormat::csv || starts_as_table(start, is_known)) return FileFormat::csv;
  if (named == FileFormat::parquet) {
    throw InputError("{} is named as Parquet, but does not start with PAR1; download it again",
                     path.string());
  }
  return FileFormat::text;
}

void read_rows(const std::filesystem::path& path, FileFormat format, const IsKnownColumn& is_known,
               const TakeRow& take) {
  switch (format) {
    case FileFormat::json:
      read_json_rows(path, is_known, take);
      break;
    case FileFormat::csv:
      read_csv_rows(path, is_known, take);
      break;
    case FileFormat::parquet:
      read_parquet_rows(path, duckdb_program(), is_known, take);
      break;
    case FileFormat::text:
    case FileFormat::ids:
      throw Error("read_rows: {} holds {}, and no rows", path.string(), to_string(format));
  }
}

}  // namespace troupe::lm
