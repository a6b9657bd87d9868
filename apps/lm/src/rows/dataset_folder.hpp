#pragma once

#include <filesystem>
#include <vector>

namespace troupe::lm {

/// Each list is sorted.
struct DatasetFiles {
  std::vector<std::filesystem::path> train, validation, test;
  /// A data set's metadata, and its files that belong to no split.
  std::vector<std::filesystem::path> ignored;
};

/// Sorts the files of a data set, as Hugging Face lays one out, into splits by their names. In a
/// plain folder of documents, all but its README and licence are for training. Throws an
/// `InputError` if no file is for training, or if a split is there twice.
DatasetFiles list_dataset(const std::filesystem::path& folder);

/// All the files, whatever their names say, sorted.
std::vector<std::filesystem::path> list_files(const std::filesystem::path& folder);

}  // namespace troupe::lm
