#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "troupe/lm/columns.hpp"
#include "troupe/lm/text_format.hpp"
#include "troupe/lm/tokens.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::lm {

enum class RecordForm : uint8_t { text, completion, conversation };

/// Where a record, or a sample, lies among a corpus's `ids` and `labels`.
struct RecordSpan {
  int64_t start = 0;
  int32_t length = 0;
  int32_t learned = 0;  ///< How many of its tokens have a label.
  int32_t needed = 0;  ///< The inputs that training needs: the tokens before the last labelled one.
  int32_t is_text = 0;  ///< Plain text can be cut into several samples, and lose nothing.
};

/// A list of spans that stays on disk. Copies share it, and any thread may read it.
class RecordIndex {
 public:
  RecordIndex() = default;
  /// A null `file` makes an empty index.
  explicit RecordIndex(std::shared_ptr<const InputFile> file);

  int64_t size() const { return size_; }
  /// These throw a `ShapeError` for a position out of range.
  RecordSpan operator[](int64_t index) const;
  RecordIndex slice(int64_t first, int64_t count) const;
  void for_each(const std::function<void(const RecordSpan&)>& visit) const;

 private:
  std::shared_ptr<const InputFile> file_;
  int64_t first_ = 0;
  int64_t size_ = 0;
};

/// What was read and how, for telling the user.
struct DataSummary {
  struct File {
    std::filesystem::path path;
    std::string_view format;  ///< As "CSV".
  };
  /// How many records a remark applies to, and the file and line of the first.
  struct Tally {
    int64_t records = 0;
    std::string first;
  };

  std::vector<File> files;
  std::vector<std::filesystem::path> unread_files;
  /// The validation split of a data set's folder. These files are also in `unread_files`.
  std::vector<std::filesystem::path> validation_files;

  /// Records, by their form and the keys that they were made from.
  std::map<std::pair<RecordForm, std::vector<std::string>>, int64_t> forms;
  std::set<std::string> ignored_keys;
  /// The added tokens, such as <|im_end|>, that occur in the conversations.
  std::set<int64_t> chat_tokens;

  /// What the user should know, as "an empty completion".
  std::map<std::string, Tally> remarks;
  /// What the model would need but the chat template leaves out, such as "tool calls".
  std::map<std::string, Tally> omissions;

  bool has(RecordForm form) const;
};

struct DataOptions {
  /// Which files of a data set's folder to read. Validation and test files stand in for each other.
  enum class Split : uint8_t { train, validation, test };

  int64_t vocabulary = 256;
  /// Called only if there is text, and at most once.
  std::function<TextFormat()> format = [] { return TextFormat(); };
  Columns columns;
  /// Whether text records are joined into `Corpus::stream`, instead of each making a sample.
  bool joins_text = false;
  Split split = Split::train;
  /// Turns format detection on. Without it, all of a folder's files are read, a table is read as
  /// plain text, and only a file's name decides its format.
  bool detects = true;
};

/// A user's data as token ids, which stay on disk. Copies share them, and any thread may read them.
struct Corpus {
  std::string name;
  /// All the plain text, end to end.
  Tokens stream;
  RecordIndex records;
  Tokens ids;
  Tokens labels;  ///< Each id where the loss covers it, and otherwise `ignore_index`.
  DataSummary summary;
  /// Whether the records are preference pairs: a chosen answer with its prompt, and then the
  /// rejected one with its prompt. Such a corpus has nothing else.
  bool has_pairs = false;

  /// Reads files and folders of text, records or ids, in order. Throws an `InputError` that names
  /// the file, the line and the cause.
  static Corpus read(const std::vector<std::filesystem::path>& paths, const DataOptions& options);
  /// Throws an `InputError` unless `text` is UTF-8, and its ids are within the vocabulary.
  static Corpus of_text(std::string name, std::string_view text, const DataOptions& options);

  /// In the stream and the records together.
  int64_t tokens() const;
  /// The sample length that would hold the longest record; 0 if there are no records.
  int64_t longest_record() const;

  /// Splits both the stream and the records in two. The second part is the last `fraction`, from 0
  /// to 1.
  std::pair<Corpus, Corpus> split(double fraction) const;
};

}  // namespace troupe::lm
