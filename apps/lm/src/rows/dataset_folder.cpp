#include "rows/dataset_folder.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <set>

#include "rows/file_names.hpp"
#include "text/text_file.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

enum class FileRole : uint8_t { records, document, metadata };

struct FolderEntry {
  fs::path path;  ///< Relative to the folder.
  FileRole role = FileRole::document;
  std::optional<SplitName> name;
};

using FolderEntries = std::vector<FolderEntry>;

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) != 0;
}

/// What file managers, archivers and Excel leave beside a user's files.
bool is_folder_clutter(const std::string& name) {
  return name.starts_with('.') || name.starts_with("~$") ||
         is_one_of(name, {"__MACOSX", "Thumbs.db", "desktop.ini"});
}

FileRole role_of(const fs::path& path) {
  std::string stem = path.stem();
  for (char& c : stem) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (extension_of(path) == ".json" &&
      is_one_of(stem, {"dataset_info", "dataset_infos", "dataset_dict", "dataset-metadata",
                       "config", "state", "metadata", "croissant", "stats"})) {
    return FileRole::metadata;
  }
  const FileFormat format = format_by_name(path);
  if (is_unreadable_table(path) || (format != FileFormat::text && format != FileFormat::ids)) {
    return FileRole::records;
  }
  const bool is_about_data =
      is_one_of(stem.substr(0, stem.find_first_of("-_.")), {"readme", "license", "licence"}) ||
      is_one_of(stem, {"copying", "notice", "citation", "changelog"});
  return is_about_data ? FileRole::metadata : FileRole::document;
}

/// Scripts, settings and pictures, which come with a data set and are not its data.
bool is_accessory(const FolderEntry& entry) {
  return entry.role == FileRole::metadata ||
         is_one_of(extension_of(entry.path), {".py", ".ipynb", ".sh", ".yaml", ".yml", ".png",
                                              ".jpg", ".jpeg", ".gif", ".svg", ".webp"});
}

FolderEntries entries_in(const fs::path& folder) try {
  FolderEntries entries;
  using Walk = fs::recursive_directory_iterator;
  for (Walk entry(folder, fs::directory_options::follow_directory_symlink); entry != Walk();
       ++entry) {
    if (is_folder_clutter(entry->path().filename())) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      const fs::path path = entry->path().lexically_relative(folder);
      const FileRole role = role_of(path);
      entries.push_back({path, role, split_name_of(path, role == FileRole::document)});
      if (role == FileRole::metadata) entries.back().name.reset();
    }
  }
  if (entries.empty()) throw InputError("the folder {} has no files", folder.string());
  std::ranges::sort(entries, {}, &FolderEntry::path);
  return entries;
} catch (const fs::filesystem_error& error) {
  throw InputError("cannot read the folder {}: {}", folder.string(), error.code().message());
}

/// Clears the split of documents whose names match one only by chance. "Train" and "test" are
/// common words in titles, so a document keeps its split only with more evidence: a sibling for
/// another split, as wiki.train.txt has in wiki.test.txt; a bare name, in a folder where every
/// document's name is bare; or a bare held-out name at the top, such as test.txt.
void forget_chance_names(FolderEntries& entries) {
  std::map<std::string, std::set<DataSplit>> splits;  // By pattern.
  bool all_are_bare = true;
  for (FolderEntry& entry : entries) {
    const bool is_page = is_one_of(extension_of(entry.path), {".md", ".rst", ".html"});
    if (entry.role == FileRole::document && (is_page || is_accessory(entry)) && entry.name &&
        entry.name->configuration == entry.path.parent_path()) {
      entry.name.reset();  // training.md and train.py are about training.
    }
    if (entry.name) splits[entry.name->pattern].insert(entry.name->split);
    if (entry.role == FileRole::document && !is_accessory(entry)) {
      all_are_bare = all_are_bare && entry.name && entry.name->is_bare;
    }
  }
  const bool has_training = std::ranges::any_of(
      entries, [](const FolderEntry& e) { return e.name && e.name->split == DataSplit::train; });
  for (FolderEntry& entry : entries) {
    if (entry.role != FileRole::document || !entry.name) continue;
    const std::set<DataSplit>& siblings = splits[entry.name->pattern];
    const bool has_sibling = siblings.size() > 1 && siblings.contains(DataSplit::train);
    const bool is_held_out = entry.name->is_bare && entry.name->split != DataSplit::train &&
                             !entry.path.has_parent_path();
    if (!has_sibling && !is_held_out && !(all_are_bare && has_training)) entry.name.reset();
  }
}

[[noreturn]] void fail_repeated(const fs::path& folder, std::string_view what, const fs::path& one,
                                const fs::path& other) {
  throw InputError(
      "the folder {} has {}, as in {} and {}, so the same data could be used twice; give --data "
      "the files or the subfolder that you want",
      folder.string(), what, one.string(), other.string());
}

void refuse_repeated_splits(const fs::path& folder, const FolderEntries& entries) {
  std::map<DataSplit, const FolderEntry*> firsts;
  for (const FolderEntry& entry : entries) {
    if (!entry.name) continue;
    refuse_unreadable_table(folder / entry.path);
    const FolderEntry& first = *firsts.emplace(entry.name->split, &entry).first->second;
    if (format_by_name(entry.path) != format_by_name(first.path)) {
      fail_repeated(folder, "a split in several formats", first.path, entry.path);
    }
    if (entry.name->configuration != first.name->configuration) {
      fail_repeated(folder, "a split in several configurations", first.path, entry.path);
    }
  }
}

/// Refuses one file in two formats, such as data.json beside data.jsonl.gz.
void refuse_copies(const fs::path& folder, const std::vector<fs::path>& files) {
  std::map<fs::path, fs::path> by_stem;
  for (const fs::path& file : files) {
    const fs::path name = without_compression(file);
    const bool is_text = format_by_name(file) == FileFormat::text;
    const auto [first, is_new] =
        by_stem.emplace(is_text ? name : fs::path(name).replace_extension(), file);
    if (is_new) continue;
    fail_repeated(folder, "a file in several formats", first->second.lexically_relative(folder),
                  file.lexically_relative(folder));
  }
}

}  // namespace

std::vector<fs::path> list_files(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const FolderEntry& entry : entries_in(folder)) files.push_back(folder / entry.path);
  return files;
}

DatasetFiles list_dataset(const fs::path& folder) {
  FolderEntries entries = entries_in(folder);
  forget_chance_names(entries);
  refuse_repeated_splits(folder, entries);
  const auto any = [&](const auto& holds) { return std::ranges::any_of(entries, holds); };
  const bool has_splits = any([](const FolderEntry& entry) { return entry.name.has_value(); });
  const bool has_records = any([](const FolderEntry& e) { return e.role == FileRole::records; });
  const bool has_documents =
      any([](const FolderEntry& e) { return e.role == FileRole::document && !is_accessory(e); });
  const bool is_described =
      any([](const FolderEntry& e) { return e.path.string().starts_with("dataset_info"); });
  const bool is_dataset = has_splits || is_described || (has_records && !has_documents);

  DatasetFiles files;
  const std::array splits{&files.train, &files.validation, &files.test};
  for (const FolderEntry& entry : entries) {
    // Deeper in a folder of documents, a README is one of them.
    const bool describes_data =
        entry.role == FileRole::metadata && (has_records || !entry.path.has_parent_path());
    if (entry.name) {
      splits.at(static_cast<size_t>(entry.name->split))->push_back(folder / entry.path);
    } else if (has_splits || describes_data || (is_dataset && is_accessory(entry))) {
      files.ignored.push_back(folder / entry.path);
    } else {
      refuse_unreadable_table(folder / entry.path);
      files.train.push_back(folder / entry.path);
    }
  }
  if (files.train.empty()) {
    if (!has_splits) {
      throw InputError(
          "the folder {} describes a data set, but has none of its data; download "
          "its data files too",
          folder.string());
    }
    const fs::path& held_out = files.test.empty() ? files.validation.front() : files.test.front();
    throw InputError(
        "the folder {} has no training file: {} is named as a held-out split, and none as train; "
        "put train in the training file's name, rename that file, or give --data the files "
        "themselves",
        folder.string(), held_out.lexically_relative(folder).string());
  }
  if (is_dataset) {
    for (const std::vector<fs::path>* split : splits) refuse_copies(folder, *split);
  }
  return files;
}

}  // namespace troupe::lm
