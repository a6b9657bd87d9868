#pragma once

// What the name of a data file says about it.

#include <filesystem>

#include "rows/rows.hpp"

namespace troupe::lm {

/// data.jsonl for data.jsonl.gz, and for data.jsonl.
std::filesystem::path without_compression(const std::filesystem::path& path);

/// `text` for an extension that says nothing else.
FileFormat format_by_name(const std::filesystem::path& path);

/// Whether it is named as a workbook or an Arrow file, which hold records that Troupe cannot read.
bool is_unreadable_table(const std::filesystem::path& path);

/// Throws an `InputError` with the remedy, if `is_unreadable_table(path)`.
void refuse_unreadable_table(const std::filesystem::path& path);

}  // namespace troupe::lm
