#include "rows/file_names.hpp"

#include <algorithm>

#include "text/text_file.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

bool has_extension(const std::filesystem::path& path,
                   std::initializer_list<std::string_view> extensions) {
  return std::ranges::count(extensions, extension_of(path)) != 0;
}

bool is_workbook(const std::filesystem::path& path) {
  return has_extension(path, {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"});
}

}  // namespace

std::filesystem::path without_compression(const std::filesystem::path& path) {
  if (!has_extension(path, {".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"})) return path;
  return std::filesystem::path(path).replace_extension();
}

FileFormat format_by_name(const std::filesystem::path& path) {
  const std::filesystem::path name = without_compression(path);
  if (has_extension(name, {".json", ".jsonl", ".ndjson"})) return FileFormat::json;
  if (has_extension(name, {".csv", ".tsv"})) return FileFormat::csv;
  if (has_extension(name, {".parquet"})) return FileFormat::parquet;
  return has_extension(name, {".bin"}) ? FileFormat::ids : FileFormat::text;
}

bool is_unreadable_table(const std::filesystem::path& path) {
  return is_workbook(path) || has_extension(path, {".arrow", ".feather"});
}

void refuse_unreadable_table(const std::filesystem::path& path) {
  if (is_workbook(path)) {
    throw InputError("{} is a workbook; save its sheet as CSV UTF-8, and give that file",
                     path.string());
  }
  if (is_unreadable_table(path)) {
    throw InputError(
        "{} is an Arrow file, as save_to_disk writes; export the split with "
        "to_json(\"train.jsonl\") or to_parquet(\"train.parquet\"), and give that file",
        path.string());
  }
}

}  // namespace troupe::lm
