#include "records/record_encoder.hpp"

#include <algorithm>

#include "troupe/tensor/losses.hpp"

namespace troupe::lm {
namespace {

/// Labels all ids from `first` on, except id 0 of the record, which has nothing before it to be
/// predicted from.
EncodedRecord learned_from(size_t first, const Ids& ids) {
  EncodedRecord record{ids, ids};
  std::fill_n(record.labels.begin(), std::min(std::max<size_t>(first, 1), ids.size()),
              ignore_index);
  return record;
}

void end_with(int64_t eos, Ids& ids) {
  if (ids.empty() || ids.back() != eos) ids.push_back(eos);
}

}  // namespace

EncodedRecord RecordEncoder::encode(const Record& record) {
  if (!record.lacks.empty()) return {.remarks = {"left out, with no " + record.lacks}};
  if (record.form == RecordForm::text) return encode_text(record.text);
  return record.form == RecordForm::completion ? encode_completion(record)
                                               : encode_conversation(record.conversation);
}

EncodedRecord RecordEncoder::encode_text(const std::string& text) const {
  if (text.empty()) return {};
  const Tokenizer& tokenizer = format_->tokenizer;
  Ids ids = tokenizer.encode_start(text);
  ids.insert(ids.end(), tokenizer.suffix().begin(), tokenizer.suffix().end());
  end_with(format_->required_eos(), ids);
  return learned_from(0, ids);
}

// The prompt is encoded alone, as it will be when the model is asked.
EncodedRecord RecordEncoder::encode_completion(const Record& record) const {
  Ids ids = format_->tokenizer.encode_start(record.text);
  const size_t prompt = ids.size();
  Ids completion = record.text.empty() ? format_->tokenizer.encode(record.completion)
                                       : format_->tokenizer.encode_continuation(record.completion);
  end_with(format_->required_eos(), completion);
  ids.insert(ids.end(), completion.begin(), completion.end());
  if (ids.size() < 2) throw InputError("both the prompt and the completion are empty");
  EncodedRecord result = learned_from(prompt, ids);
  if (record.completion.empty())
    result.remarks.emplace_back("an empty completion, so only EOS is learned");
  return result;
}

EncodedRecord RecordEncoder::encode_conversation(const Conversation& conversation) {
  if (!chat_) chat_.emplace(*format_);
  EncodedConversation encoded = chat_->encode(conversation);
  EncodedRecord result{std::move(encoded.ids), std::move(encoded.labels)};
  for (const auto& [what, is_essential] : encoded.omissions) {
    std::vector<std::string>& list = is_essential ? result.omissions : result.remarks;
    const std::string entry = is_essential ? what : "the chat template leaves out " + what;
    if (std::ranges::count(list, entry) == 0) list.push_back(entry);
  }
  if (!encoded.ends_turns) {
    result.remarks.emplace_back(
        "no special token of this model ends an answer, so it will not learn to stop there; "
        "--chat-template plain ends answers with EOS");
  }
  return result;
}

}  // namespace troupe::lm
