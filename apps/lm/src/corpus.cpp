// Reading a corpus.

#include "troupe/lm/corpus.hpp"

#include <algorithm>

#include "spool.hpp"
#include "text/records.hpp"
#include "text/text_file.hpp"
#include "troupe/tensor/losses.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

/// What file managers and archivers leave beside a user's files.
bool is_clutter(const std::string& name) {
  return name.starts_with('.') || name == "__MACOSX" || name == "Thumbs.db" ||
         name == "desktop.ini";
}

std::vector<fs::path> files_in(const fs::path& folder) try {
  std::vector<fs::path> files;
  using Walk = fs::recursive_directory_iterator;
  for (Walk entry(folder, fs::directory_options::follow_directory_symlink); entry != Walk();
       ++entry) {
    if (is_clutter(entry->path().filename())) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      files.push_back(entry->path());
    }
  }
  if (files.empty()) throw InputError("the folder {} has no files", folder.string());
  std::ranges::sort(files);
  return files;
} catch (const fs::filesystem_error& error) {
  throw InputError("cannot read the folder {}: {}", folder.string(), error.code().message());
}

bool holds_records(const fs::path& path) {
  const std::string extension = extension_of(path);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

class CorpusBuilder {
 public:
  CorpusBuilder(std::string name, int64_t vocabulary)
      : corpus_{std::move(name)}, vocabulary_(vocabulary) {}

  void add_text(const Ids& ids) {
    check(ids);
    text_.append(ids);
  }

  void add_record(const Record& record) {
    if (record.labels.empty()) {
      add_text(record.ids);
      return;
    }
    check(record.ids);
    if (record.is_conversation) corpus_.has_conversations = true;
    ids_.append(record.ids);
    labels_.append(record.labels);
    const auto learned =
        std::ranges::find_if(record.labels, [](int64_t label) { return label != ignore_index; });
    corpus_.exchanges.push_back({exchange_tokens_, static_cast<int32_t>(record.ids.size()),
                                 static_cast<int32_t>(learned - record.labels.begin())});
    exchange_tokens_ += std::ssize(record.ids);
  }

  /// These stay where they are.
  void add_stored(const fs::path& path) {
    parts_.insert(parts_.end(), {text_.finish(), Tokens::open(path, vocabulary_)});
  }

  Corpus finish() && {
    parts_.push_back(text_.finish());
    corpus_.stream = Tokens::join(corpus_.name, std::move(parts_));
    corpus_.ids = ids_.finish();
    corpus_.labels = labels_.finish();
    return std::move(corpus_);
  }

 private:
  void check(const Ids& ids) const {
    if (ids.empty() || std::ranges::max(ids) < vocabulary_) return;
    throw InputError("the tokenizer gives the id {}, which is outside the model's vocabulary of {}",
                     std::ranges::max(ids), vocabulary_);
  }

  Corpus corpus_;
  int64_t vocabulary_;
  std::vector<Tokens> parts_;
  Spool text_, ids_, labels_;
  int64_t exchange_tokens_ = 0;
};

}  // namespace

Corpus Corpus::read(const fs::path& path, int64_t vocabulary,
                    const std::function<TextFormat()>& format) {
  std::error_code ignored;
  const bool is_folder = fs::is_directory(path, ignored);
  CorpusBuilder builder(path.string(), vocabulary);
  std::optional<TextFormat> text;
  for (const fs::path& file : is_folder ? files_in(path) : std::vector{path}) {
    if (Tokens::holds_ids(file)) {
      builder.add_stored(file);
      continue;
    }
    if (!text) text = format();
    if (holds_records(file)) {
      read_records(file, *text, [&](const Record& record) { builder.add_record(record); });
      continue;
    }
    std::optional<int64_t> last;
    read_document(file, text->tokenizer, [&](const Ids& ids) {
      builder.add_text(ids);
      if (!ids.empty()) last = ids.back();
    });
    if (is_folder && last && last != text->required_eos()) builder.add_text({*text->eos});
  }
  return std::move(builder).finish();
}

Corpus Corpus::of_text(std::string name, std::string_view text, int64_t vocabulary,
                       const Tokenizer& tokenizer) {
  CorpusBuilder builder(std::move(name), vocabulary);
  for (const Ids& ids : {tokenizer.prefix(), tokenizer.encode(text), tokenizer.suffix()}) {
    builder.add_text(ids);
  }
  return std::move(builder).finish();
}

}  // namespace troupe::lm
