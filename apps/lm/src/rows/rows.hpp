#pragma once

// Turns a user's file into rows, whatever its format. What a row's keys mean is decided elsewhere.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

namespace troupe::lm {

/// Its keys keep the file's order.
using Row = nlohmann::ordered_json;

inline constexpr size_t max_record_bytes = 16 << 20;
/// The limit for each object and each table, since a `Row` finds a key by linear search.
inline constexpr size_t max_row_keys = 1024;

enum class FileFormat : uint8_t { text, ids, json, csv, parquet };

/// "text", "token ids", "JSON", "CSV" or "Parquet".
std::string_view to_string(FileFormat format);

/// Whether a column or key, as spelled in the file, is one that records are made from.
using IsKnownColumn = std::function<bool(std::string_view name)>;

/// `place` is "line 7", "record 3" or "row 12".
using TakeRow = std::function<void(Row row, const std::string& place)>;

/// Goes by the file's extension, and by its contents where the name misleads. Throws an
/// `InputError` for a format that cannot be read.
FileFormat format_of(const std::filesystem::path& path, const IsKnownColumn& is_known);

/// Calls `take` with each row of a JSON, CSV or Parquet file. A row is always an object. An
/// `InputError`, from the reader or from `take`, gets "PATH, PLACE: " in front.
void read_rows(const std::filesystem::path& path, FileFormat format, const IsKnownColumn& is_known,
               const TakeRow& take);

/// JSON that a cell or a string holds, under the same limits as a record. Throws an `InputError`.
Row parse_row_value(std::string_view text);

}  // namespace troupe::lm
