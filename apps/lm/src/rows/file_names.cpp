#include "rows/file_names.hpp"

#include <algorithm>
#include <cctype>
#include <map>
#include <vector>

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

/// The split that `word` names. The words are those of the `datasets` library, alone or as in
/// testset and trainData.
std::optional<DataSplit> split_called(std::string word) {
  for (const std::string_view ending : {"set", "data"}) {
    if (word.ends_with(ending)) word.resize(word.size() - ending.size());
  }
  static const std::map<std::string, DataSplit> splits{{"train", DataSplit::train},
                                                       {"training", DataSplit::train},
                                                       {"validation", DataSplit::validation},
                                                       {"valid", DataSplit::validation},
                                                       {"val", DataSplit::validation},
                                                       {"dev", DataSplit::validation},
                                                       {"test", DataSplit::test},
                                                       {"testing", DataSplit::test},
                                                       {"eval", DataSplit::test},
                                                       {"evaluation", DataSplit::test}};
  const auto found = splits.find(word);
  return found == splits.end() ? std::nullopt : std::optional(found->second);
}

/// In lower case, and without the "of" of 00001-of-00004.
std::vector<std::string> words_in_name(std::string_view name) {
  std::vector<std::string> words(1);
  for (const char c : name) {
    if (std::string_view("-._ ()[]0123456789").find(c) != std::string_view::npos) {
      words.emplace_back();
    } else {
      words.back() += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    }
  }
  std::erase_if(words, [](const std::string& word) { return word.empty() || word == "of"; });
  return words;
}

std::optional<SplitName> read_split_name(const std::filesystem::path& parent,
                                         const std::string& name) {
  const std::vector<std::string> words = words_in_name(name);
  std::optional<DataSplit> split;
  std::string pattern = parent.string() + '/';
  for (const std::string& word : words) {
    split = std::max(split, split_called(word));
    pattern += split_called(word) ? "* " : word + ' ';
  }
  if (!split) return std::nullopt;
  // In a shard's name, all that comes before the numbers is the split: train_sft is not train_gen.
  constexpr size_t number_width = std::string_view("-00000").size();
  const size_t of = name.find("-of-0");
  const bool is_variant = of != std::string::npos && of > number_width && words.size() > 1 &&
                          !split_called(name.substr(0, of - number_width));
  return SplitName{*split, words.size() == 1, pattern,
                   is_variant ? parent / name.substr(0, of - number_width) : parent};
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

std::optional<SplitName> split_name_of(const std::filesystem::path& path, bool is_document) {
  std::optional<SplitName> found;
  const auto consider = [&](std::optional<SplitName> name) {
    if (name && (!found || name->split > found->split)) found = std::move(name);
  };
  std::filesystem::path parent;
  for (const std::filesystem::path& folder : path.parent_path()) {
    consider(read_split_name(parent, folder));
    parent /= folder;
  }
  // The extension is a word too where it names a split, as in corpus.train.
  const std::filesystem::path file = without_compression(path.filename());
  std::optional<SplitName> own = read_split_name(parent, file.stem());
  if (!own) own = read_split_name(parent, file);
  if (own && (!found || !is_document || own->is_bare)) consider(std::move(own));
  return found;
}

}  // namespace troupe::lm
