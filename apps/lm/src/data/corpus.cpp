#include "troupe/lm/corpus.hpp"

#include <algorithm>

#include "data/document.hpp"
#include "data/spool.hpp"
#include "records/preference.hpp"
#include "records/record_encoder.hpp"
#include "rows/dataset_folder.hpp"
#include "rows/file_names.hpp"
#include "text/unicode.hpp"
#include "troupe/tensor/losses.hpp"

namespace troupe::lm {
namespace {

using Paths = std::vector<std::filesystem::path>;

/// A summary's lists stay short however many kinds of record there are.
constexpr size_t most_listed_kinds = 16;

void count_each(const std::vector<std::string>& findings, const std::string& place,
                std::map<std::string, DataSummary::Tally>& tallies) {
  for (const std::string& finding : findings) {
    ++tallies.try_emplace(finding, DataSummary::Tally{0, place}).first->second.records;
  }
}

bool is_label(int64_t label) { return label != ignore_index; }

class CorpusBuilder {
 public:
  CorpusBuilder(std::string name, const DataOptions& options)
      : corpus_{std::move(name)}, options_(&options) {
    // Validation data uses the same column names as the training data, but need not have every
    // named column.
    if (options.split == DataOptions::Split::validation) return;
    for (const auto& [column, field] : options.columns.named()) {
      if (field != Field::ignored) unseen_columns_.insert(column);
    }
  }

  /// The files to read for `path`, which may be a folder.
  Paths choose_files(const std::filesystem::path& path) {
    if (std::error_code ignored; !is_directory(path, ignored)) return {path};
    if (!options_->detects) return list_files(path);
    DatasetFiles found = list_dataset(path);
    using enum DataOptions::Split;
    Paths* chosen = &found.train;
    if (options_->split != train && !found.test.empty()) chosen = &found.test;
    if (options_->split != train && !found.validation.empty() &&
        (options_->split == validation || found.test.empty())) {
      chosen = &found.validation;
    }
    Paths files = std::exchange(*chosen, {});
    std::ranges::copy(found.validation, std::back_inserter(corpus_.summary.validation_files));
    for (const Paths& others : {found.train, found.validation, found.test, found.ignored}) {
      std::ranges::copy(others, std::back_inserter(corpus_.summary.unread_files));
    }
    return files;
  }

  void add_file(const std::filesystem::path& path, bool is_alone) {
    const auto is_known = [this](std::string_view column) {
      return options_->columns.field_of(column).value_or(Field::ignored) != Field::ignored;
    };
    FileFormat kind = options_->detects ? format_of(path, is_known) : format_by_name(path);
    if (kind == FileFormat::csv && !options_->detects) kind = FileFormat::text;
    corpus_.summary.files.push_back({path, to_string(kind)});
    if (kind == FileFormat::ids) {  // Token ids are read in place, and not spooled.
      parts_.insert(parts_.end(), {text_.finish(), Tokens::open(path, options_->vocabulary)});
    } else if (kind == FileFormat::text) {
      add_document(path, is_alone);
    } else {
      RecordEncoder encoder(format());
      read_rows(path, kind, is_known, [&](const Row& row, const std::string& place) {
        if (!unseen_columns_.empty()) {
          for (const auto& [key, value] : row.items()) unseen_columns_.erase(folded(key));
        }
        add_row(row, encoder, fmt::format("{}, {}", path.string(), place));
      });
    }
  }

  void add_text(const Ids& ids) {
    check(ids);
    text_.append(ids);
  }

  const TextFormat& format() { return format_ ? *format_ : format_.emplace(options_->format()); }

  Corpus finish() && {
    if (!unseen_columns_.empty()) {
      throw InputError("--columns names {}, but {} has no such column", *unseen_columns_.begin(),
                       corpus_.name);
    }
    parts_.push_back(text_.finish());
    corpus_.stream = Tokens::join(corpus_.name, std::move(parts_));
    if (corpus_.has_pairs && corpus_.stream.size() > 0) refuse_mixture();
    corpus_.records = RecordIndex(index_.finish());
    corpus_.ids = ids_.finish();
    corpus_.labels = labels_.finish();
    return std::move(corpus_);
  }

 private:
  void add_document(const std::filesystem::path& path, bool is_alone) {
    std::optional<int64_t> last;
    read_document(path, format().tokenizer, [&](const Ids& ids) {
      add_text(ids);
      if (!ids.empty()) last = ids.back();
    });
    if (!is_alone && last && last != format().required_eos()) add_text({format().required_eos()});
  }

  void add_row(const Row& row, RecordEncoder& encoder, const std::string& place) {
    const int64_t earlier_ids = ids_.size();
    if (const auto records = parse_preference(row, options_->columns)) {
      if (options_->joins_text) throw InputError("--join-text cannot join ranked answers");
      const auto [chosen, rejected] = encode_preference(*records, encoder);
      count_each(chosen.remarks, place, corpus_.summary.remarks);
      count_each(chosen.omissions.empty() ? rejected.omissions : chosen.omissions, place,
                 corpus_.summary.omissions);
      if (chosen.ids.empty()) return;
      summarize(records->front(), chosen.ids);
      for (const EncodedRecord& answer : {chosen, rejected}) append(answer, false);
      corpus_.has_pairs = true;
    } else {
      const Record record = parse_record(row, options_->columns, options_->joins_text);
      add_record(record, encoder.encode(record), place);
      has_plain_records_ |= ids_.size() > earlier_ids;
    }
    if (corpus_.has_pairs && has_plain_records_) refuse_mixture();
  }

  [[noreturn]] static void refuse_mixture() {
    throw InputError(
        "the data has records with chosen and rejected, and others without; train on each kind in "
        "a "
        "run of its own");
  }

  void add_record(const Record& record, EncodedRecord encoded, const std::string& place) {
    const bool is_empty = std::ranges::none_of(encoded.labels, is_label);
    const bool is_text = record.form == RecordForm::text;
    if (is_empty && !is_text && record.lacks.empty())
      encoded.remarks = {"left out, with no answer to learn"};
    count_each(encoded.remarks, place, corpus_.summary.remarks);
    count_each(encoded.omissions, place, corpus_.summary.omissions);
    if (is_empty) return;

    summarize(record, encoded.ids);
    if (is_text && options_->joins_text) {
      add_text(encoded.ids);
    } else {
      append(encoded, is_text);
    }
  }

  void append(const EncodedRecord& encoded, bool is_text) {
    check(encoded.ids);
    const Ids& labels = encoded.labels;
    const auto learned = static_cast<int32_t>(std::ranges::count_if(labels, is_label));
    const auto needed =
        labels.rend() - std::ranges::find_if(labels.rbegin(), labels.rend(), is_label) - 1;
    const RecordSpan span{ids_.size(), static_cast<int32_t>(labels.size()), learned,
                          static_cast<int32_t>(needed), is_text ? 1 : 0};
    index_.append(std::as_bytes(std::span(&span, 1)));
    ids_.append(encoded.ids);
    labels_.append(labels);
  }

  void summarize(const Record& record, const Ids& ids) {
    DataSummary& summary = corpus_.summary;
    std::pair kind(record.form, record.used_keys);
    if (summary.forms.size() >= most_listed_kinds && !summary.forms.contains(kind))
      kind.second.clear();
    ++summary.forms[kind];
    for (const std::string& key : record.ignored_keys) {
      if (summary.ignored_keys.size() < most_listed_kinds)
        summary.ignored_keys.insert(key.substr(0, 40));
    }
    if (record.form != RecordForm::conversation) return;
    for (const int64_t id : ids) {
      if (format_->tokenizer.is_added(id)) summary.chat_tokens.insert(id);
    }
  }

  void check(const Ids& ids) const {
    if (ids.empty() || std::ranges::max(ids) < options_->vocabulary) return;
    throw InputError("the tokenizer gives the id {}, which is outside the model's vocabulary of {}",
                     std::ranges::max(ids), options_->vocabulary);
  }

  Corpus corpus_;
  const DataOptions* options_;
  std::optional<TextFormat> format_;
  std::set<std::string> unseen_columns_;
  std::vector<Tokens> parts_;
  TokenSpool text_, ids_, labels_;
  Spool index_;
  bool has_plain_records_ = false;
};

}  // namespace

bool DataSummary::has(RecordForm form) const {
  return std::ranges::any_of(forms, [&](const auto& entry) { return entry.first.first == form; });
}

Corpus Corpus::read(const Paths& paths, const DataOptions& options) {
  std::string name;
  for (const std::filesystem::path& path : paths)
    name += (name.empty() ? "" : " + ") + path.string();
  CorpusBuilder builder(name, options);
  for (const std::filesystem::path& path : paths) {
    for (const std::filesystem::path& file : builder.choose_files(path)) {
      builder.add_file(file, paths.size() == 1 && file == path);
    }
  }
  return std::move(builder).finish();
}

Corpus Corpus::of_text(std::string name, std::string_view text, const DataOptions& options) {
  CorpusBuilder builder(std::move(name), options);
  const Tokenizer& tokenizer = builder.format().tokenizer;
  builder.add_text(tokenizer.encode_start(text));
  builder.add_text(tokenizer.suffix());
  return std::move(builder).finish();
}

int64_t Corpus::tokens() const {
  int64_t count = stream.size();
  records.for_each([&](const RecordSpan& record) { count += record.length; });
  return count;
}

int64_t Corpus::longest_record() const {
  int32_t longest = 0;
  records.for_each([&](const RecordSpan& record) { longest = std::max(longest, record.needed); });
  return longest;
}

std::pair<Corpus, Corpus> Corpus::split(double fraction) const {
  const auto cut = [&](const auto& all) {
    auto kept = static_cast<int64_t>(static_cast<double>(all.size()) * (1 - fraction));
    if (has_pairs) kept -= kept % 2;
    return std::pair(all.slice(0, kept), all.slice(kept, all.size() - kept));
  };
  std::pair<Corpus, Corpus> parts{*this, *this};
  std::tie(parts.first.stream, parts.second.stream) = cut(stream);
  std::tie(parts.first.records, parts.second.records) = cut(records);
  return parts;
}

}  // namespace troupe::lm
