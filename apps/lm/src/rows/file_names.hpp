#pragma once

// What the path of a data file says about its format and its split.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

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

enum class DataSplit : uint8_t { train, validation, test };

/// A word for a split, in the name of a file or of a folder above it.
struct SplitName {
  DataSplit split = DataSplit::train;
  /// Whether the name has nothing else but shard numbers: train-001.txt, and not night-train.txt.
  bool is_bare = false;
  /// The path up to that name, without the word and numbers, which sibling splits have in common.
  std::string pattern;
  /// What holds the split: "main" for main/train.csv, and "data/train_sft" for the shard
  /// data/train_sft-00000-of-00002.parquet.
  std::filesystem::path configuration;
};

/// The split that `path` names, relative to the data set. If it names several, a held-out split
/// wins, so that training_data/test.jsonl is not learned. A document in train/ may have any name,
/// though.
std::optional<SplitName> split_name_of(const std::filesystem::path& path, bool is_document);

}  // namespace troupe::lm
