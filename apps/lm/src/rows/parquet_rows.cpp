// Reading Parquet through DuckDB's program, which prints the rows as JSON Lines. Debian has no
// library for Parquet, and conda-forge's need a newer libstdc++ than a program built here loads.

#include <cerrno>
#include <system_error>

#include <fcntl.h>

#include "rows/child_output.hpp"
#include "rows/readers.hpp"
#include "text/json.hpp"

namespace troupe::lm {
namespace {

/// Prints a summary of the file, and then its rows. DuckDB gets the file as a descriptor, so no
/// user's text is taken for SQL or for a pattern of names.
constexpr std::string_view parquet_script = R"(
SET autoinstall_known_extensions = false;
SET autoload_known_extensions = false;
SET threads = 1;
SET memory_limit = '2GB';
SET temp_directory = '';
SET enable_external_file_cache = false;
SET allowed_paths = ['{0}', '/dev/stdout'];
SET enable_external_access = false;
CREATE VIEW data AS FROM read_parquet('{0}', hive_partitioning = false);
COPY (SELECT (SELECT count(*) FROM data) AS row_count,
             (SELECT list(column_name) FROM (DESCRIBE data)
              WHERE contains(column_type, 'BLOB')) AS binary_columns)
  TO '/dev/stdout' (FORMAT json);
COPY data TO '/dev/stdout' (FORMAT json);
)";

ChildOutput start_duckdb(const std::filesystem::path& duckdb, const std::filesystem::path& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) throw InputError("cannot read {}: {}", path.string(), system_message(errno));
  try {
    return {{duckdb, "-init", "/dev/null", "-batch", "-bail", "-c",
             fmt::format(parquet_script, ChildOutput::input_path)},
            file};
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::no_such_file_or_directory) {
      throw Error("cannot start {} to read {}: {}", duckdb.string(), path.string(), error.what());
    }
    throw InputError(
        "{} is Parquet, which needs DuckDB's program, duckdb, beside troupe or on PATH; install "
        "it with 'micromamba install -c conda-forge duckdb-cli', or export the data as JSON Lines",
        path.string());
  }
}

/// DuckDB prints NaN and Infinity, which JSON does not have. They become null.
std::string without_non_finite(std::string_view json) {
  std::string result;
  bool in_string = false;
  for (size_t i = 0; i < json.size(); ++i) {
    if (!in_string && (json[i] == 'N' || json[i] == 'I')) {
      if (result.ends_with('-')) result.pop_back();
      result += "null";
      i += (json[i] == 'N' ? std::string_view("NaN") : "Infinity").size() - 1;
      continue;
    }
    result += json[i];
    if (json[i] == '"') in_string = !in_string;
    if (json[i] == '\\' && ++i < json.size()) result += json[i];
  }
  return result;
}

/// Parquet gives each struct every field that any other has, with null for those that it lacked.
void drop_null_fields(Row& value) {
  if (!value.is_structured()) return;
  for (Row& part : value) drop_null_fields(part);
  if (!value.is_object()) return;
  Row kept = Row::object();
  for (auto& [key, field] : value.get_ref<Row::object_t&>()) {
    if (!field.is_null()) kept[key] = std::move(field);
  }
  value = std::move(kept);
}

/// DuckDB spells bytes out as \xC3\xA9, which must not be learned as text.
void refuse_binary_columns(const Json& summary, const IsKnownColumn& is_known) {
  for (const Json& name : list_member(summary, "binary_columns")) {
    if (!is_known(checked<std::string>("a column's name", name))) continue;
    throw InputError("the column {} holds bytes and not text; cast it to strings", excerpt(name));
  }
}

}  // namespace

std::filesystem::path duckdb_program() {
  std::error_code ignored;
  const std::filesystem::path beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename("duckdb");
  return exists(beside, ignored) ? beside : "duckdb";
}

void read_parquet_rows(const std::filesystem::path& path, const std::filesystem::path& duckdb,
                       const IsKnownColumn& is_known, const TakeRow& take) {
  ChildOutput output = start_duckdb(duckdb, path);
  int64_t expected = -1;
  if (const auto line = output.read_line(max_record_bytes)) {
    within(path.native(), [&] {
      const Json summary = parse_object(*line);
      expected = required<int64_t>(summary, "row_count", {0, 1e18});
      refuse_binary_columns(summary, is_known);
    });
  }
  int64_t count = 0;
  while (const auto line = output.read_line(max_record_bytes)) {
    const std::string place = fmt::format("row {}", ++count);
    at_place(path, place, [&] {
      if (line->size() > max_record_bytes)
        throw InputError("it is over {} bytes", max_record_bytes);
      Row row = parse_row_value(without_non_finite(*line));
      drop_null_fields(row);
      take(std::move(row), place);
    });
  }
  if (const auto failure = output.wait(); failure || count != expected) {
    throw InputError(
        "{}, row {}: DuckDB cannot read it ({}); check that the file is whole, and that duckdb is "
        "version 1.4 or later",
        path.string(), count + 1, failure.value_or("it stopped before the last row"));
  }
}

}  // namespace troupe::lm
