#include "inputs/data_summary.hpp"

#include <fmt/chrono.h>
#include <fmt/ranges.h>

#include "console/progress.hpp"

namespace troupe::cli {
namespace {

std::string abridged(std::vector<std::string> names) {
  constexpr size_t most = 8;
  if (const size_t count = names.size(); count > most) {
    names.resize(most - 1);
    names.push_back(fmt::format("and {} more", count - names.size()));
  }
  return fmt::to_string(fmt::join(names, ", "));
}

std::string records_from(const lm::DataSummary::Tally& tally) {
  return tally.records == 1 ? tally.first
                            : fmt::format("{} records, from {}", tally.records, tally.first);
}

std::string describe_template(const lm::ChatTemplate& chat) {
  return chat.is_own ? "the model's own chat template" : "the chat template " + chat.name;
}

std::string describe_form(lm::RecordForm form, const std::vector<std::string>& keys, int64_t count,
                          const lm::TextFormat& format, bool has_pairs) {
  const std::string records = fmt::format("{} of {}", count_of(count, "record", "records"),
                                          keys.empty() ? "other keys" : abridged(keys));
  if (has_pairs) {
    const std::string ranked = records + ", as ranked answers in ";
    if (form == lm::RecordForm::conversation) return ranked + describe_template(format.chat);
    const bool has_prompt = form == lm::RecordForm::completion && !keys.empty();
    return ranked + "raw text without a chat template" +
           (has_prompt ? ". For chat, make them conversations with --columns user=" + keys[0] : "");
  }
  if (form == lm::RecordForm::text) return records + ", as plain text";
  if (form == lm::RecordForm::conversation) {
    return fmt::format("{}, as conversations in {}; the assistant's turns are learned", records,
                       describe_template(format.chat));
  }
  std::string line = records + ", as raw text without a chat template; the completions are learned";
  if (keys.size() == 2) {
    line += fmt::format(
        ". For generate --chat, make them conversations with --columns user={},assistant={}",
        keys[0], keys[1]);
  }
  return line;
}

}  // namespace

std::string describe_files(const lm::Corpus& corpus) {
  std::vector<std::string> names;
  names.reserve(corpus.summary.files.size());
  for (const auto& [path, kind] : corpus.summary.files) {
    names.push_back(fmt::format("{} ({})", path.string(), kind));
  }
  return abridged(names);
}

std::vector<std::string> describe_corpus(const lm::Corpus& corpus, const lm::TextFormat& format) {
  const lm::DataSummary& summary = corpus.summary;
  std::vector<std::string> lines;
  if (!summary.files.empty()) lines.push_back("read " + describe_files(corpus));
  if (const auto& unread = summary.unread_files; !unread.empty()) {
    lines.push_back("passed over " + abridged({unread.begin(), unread.end()}));
  }
  for (const auto& [kind, count] : summary.forms) {
    lines.push_back(describe_form(kind.first, kind.second, count, format, corpus.has_pairs));
  }
  if (summary.has(lm::RecordForm::conversation) && format.chat_time &&
      format.chat.source.find("strftime_now") != std::string::npos) {
    lines.push_back(fmt::format(
        "the chat template writes the date; --chat-date {:%Y-%m-%dT%H:%M:%S} repeats this run's",
        *format.chat_time));
  }
  if (const auto& keys = summary.ignored_keys; !keys.empty()) {
    lines.push_back("ignored the keys " + abridged({keys.begin(), keys.end()}));
  }
  std::ranges::move(describe_remarks(corpus), std::back_inserter(lines));
  return lines;
}

std::vector<std::string> describe_remarks(const lm::Corpus& corpus) {
  std::vector<std::string> lines;
  lines.reserve(corpus.summary.remarks.size());
  for (const auto& [remark, tally] : corpus.summary.remarks) {
    lines.push_back(fmt::format("{}: {}", records_from(tally), remark));
  }
  return lines;
}

std::vector<std::string> describe_samples(const lm::Samples& samples, const lm::Corpus& corpus,
                                          const lm::SampleLengths& lengths) {
  const lm::Workload& work = samples.total_work();
  std::vector lines{
      fmt::format("{} of up to {} tokens: {} tokens in all, of which the loss covers {:.0f}%",
                  count_of(samples.size(), "sample", "samples"), samples.longest(), work.tokens,
                  100 * static_cast<double>(work.labels) / static_cast<double>(work.tokens))};
  if (const int64_t overlong = samples.records_cut() + samples.records_left_out(); overlong > 0) {
    lines.push_back(fmt::format(
        "{} of {} records are longer than {} tokens: {} cut short, and {} left out with nothing to "
        "learn; the longest has {}",
        overlong, corpus.records.size() / (corpus.has_pairs ? 2 : 1), lengths.record,
        samples.records_cut(), samples.records_left_out(), corpus.longest_record()));
  }
  return lines;
}

void expect_records_to_learn(const lm::Samples& samples, const lm::Corpus& corpus,
                             const lm::SampleLengths& lengths) {
  if (samples.size() > 0) return;
  if (samples.records_left_out() > 0) {
    throw InputError(
        "no record of {} has anything to learn in its first {} tokens, which is all that --seq or "
        "the model's context allows; the longest has {}",
        corpus.name, lengths.record, corpus.longest_record());
  }
  if (const auto remarks = describe_remarks(corpus);
      corpus.records.size() == 0 && !remarks.empty()) {
    throw InputError("{} has nothing to learn: {}", corpus.name, remarks.front());
  }
}

std::vector<std::string> describe_omissions(const lm::Corpus& corpus) {
  std::vector<std::string> lines;
  lines.reserve(corpus.summary.omissions.size());
  for (const auto& [what, tally] : corpus.summary.omissions) {
    lines.push_back(
        fmt::format("{}: the chat template leaves out {}; give a --chat-template that writes that, "
                    "such as chatml or plain, or set its key aside with --columns ignore=KEY",
                    records_from(tally), what));
  }
  return lines;
}

}  // namespace troupe::cli
