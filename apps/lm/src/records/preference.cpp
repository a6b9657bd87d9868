#include "records/preference.hpp"

#include <algorithm>

#include "records/messages.hpp"
#include "text/json.hpp"
#include "text/unicode.hpp"
#include "troupe/tensor/losses.hpp"

namespace troupe::lm {
namespace {

/// The key that stands for `field`, with the user's choice first; or else empty.
std::string key_for(Field field, const Row& row, const Columns& columns) {
  std::string found;
  for (const auto& [key, value] : row.items()) {
    if (columns.field_of(key) == field && (found.empty() || columns.is_named(key))) found = key;
  }
  return found;
}

/// A list of messages, from a list, from one message, or from a table's cell that spells either.
/// Anything else stays as it is.
Row as_messages(const Row& value) {
  Row held = value;
  if (value.is_string()) {
    const std::string_view text = trim(value.get_ref<const std::string&>());
    if (!text.starts_with('[') && !text.starts_with('{')) return value;
    try {
      held = parse_row_value(text);
    } catch (const InputError&) {
      return value;
    }
  }
  if (held.is_object()) held = Row::array({held});
  const auto is_message = [](const Row& x) {
    return (x.contains("role") && (x.contains("content") || x.contains("tool_calls"))) ||
           (x.contains("from") && x.contains("value"));
  };
  return held.is_array() && std::ranges::any_of(held, is_message) ? held : value;
}

bool has_its_prompt(const Row& answer, const Columns& columns) {
  if (!answer.is_array()) return false;
  Conversation conversation;
  add_messages(conversation, answer, columns, false);
  return conversation.messages.front().at("role") != "assistant";
}

/// A prompt beside whole conversations is not used, so they must have it.
void expect_repeated_prompt(const Row& row, const Columns& columns, const std::string& key) {
  const Row& turns = row.at(key);
  for (const Field field : {Field::user, Field::prompt, Field::input}) {
    const std::string name = key_for(field, row, columns);
    if (name.empty() || is_blank(row.at(name))) continue;
    const Row prompt = as_messages(row.at(name));
    const std::string text = prompt.is_string() ? Row(trim(prompt.get<std::string>())).dump() : "";
    const bool is_repeated =
        prompt.is_string()
            ? turns.dump().find(text.substr(1, text.size() - 2)) != std::string::npos
            : prompt.is_array() && std::ranges::mismatch(prompt, turns).in1 == prompt.end();
    if (is_repeated) continue;
    throw InputError(
        "{0} is a whole conversation, which does not repeat {1}; to do without {1}, pass --columns "
        "ignore={1}",
        key, name);
  }
}

/// The row as an ordinary record, whose answer is under `key`.
Record side_of(Row row, Columns columns, const std::string& key, const std::string& other) {
  if (is_blank(row.at(key))) return {.lacks = key.substr(0, 40) + " answer"};
  row.erase(other);
  row[key] = as_messages(row.at(key));
  if (within(key, [&] { return has_its_prompt(row.at(key), columns); })) {
    expect_repeated_prompt(row, columns, key);
    columns.assign(key, Field::messages);
    return parse_record(row, columns);
  }
  bool has_prompt = false;
  for (const Field field : {Field::user, Field::prompt, Field::input, Field::messages}) {
    const std::string prompt = key_for(field, row, columns);
    if (prompt.empty() || (field == Field::messages && has_prompt)) continue;
    has_prompt = true;
    row[prompt] = as_messages(row.at(prompt));
    if (field == Field::messages) columns.assign(prompt, Field::user);
  }
  // Without a prompt, each text holds its own.
  columns.assign(key, has_prompt ? Field::completion : Field::text);
  return parse_record(row, columns);
}

/// The first word, or its first bytes, since some scripts have no spaces.
std::string_view opening_of(std::string_view text) {
  return trim(text).substr(0, std::min<size_t>(trim(text).find(' '), 4));
}

}  // namespace

std::optional<std::array<Record, 2>> parse_preference(const Row& row, const Columns& columns) {
  const std::string chosen = key_for(Field::chosen, row, columns);
  const std::string rejected = key_for(Field::rejected, row, columns);
  const auto is_filled = [&](const std::string& key) {
    return !key.empty() && !is_blank(row.at(key));
  };
  if (chosen.empty() || rejected.empty()) {
    if (!is_filled(chosen) && !is_filled(rejected)) return std::nullopt;
    throw InputError(
        "it ranks answers, but has no {0} one; name that with --columns {0}=NAME, or to do without "
        "{1}, pass --columns ignore={1}",
        chosen.empty() ? "chosen" : "rejected", chosen + rejected);
  }
  const auto has_other_answer = [&] {
    return std::ranges::any_of(
        std::array{Field::assistant, Field::completion, Field::messages, Field::text},
        [&](Field field) { return is_filled(key_for(field, row, columns)); });
  };
  if (!is_filled(chosen) && !is_filled(rejected) && has_other_answer()) return std::nullopt;
  std::array records{side_of(row, columns, chosen, rejected),
                     side_of(row, columns, rejected, chosen)};
  if (records[0].lacks.empty()) records[0].lacks = records[1].lacks;
  if (records[0].lacks.empty() && records[0].form != records[1].form) {
    throw InputError("one of {} and {} is text, and the other a conversation", chosen, rejected);
  }
  if (records[0].lacks.empty() && records[0].form == RecordForm::text &&
      opening_of(records[0].text) != opening_of(records[1].text)) {
    throw InputError(
        "it has no prompt, and {} and {} do not begin with one; if a column holds it, say so, as "
        "in --columns question=NAME",
        chosen, rejected);
  }
  records[0].used_keys.push_back(rejected);
  return records;
}

std::array<EncodedRecord, 2> encode_preference(const std::array<Record, 2>& records,
                                               RecordEncoder& encoder) {
  if (!records[0].lacks.empty()) return {encoder.encode(records[0])};
  std::array pair{encoder.encode(records[0]), encoder.encode(records[1])};
  const auto [chosen, rejected] = std::ranges::mismatch(pair[0].ids, pair[1].ids);
  // Nothing comes before the first token to predict it from.
  const int64_t shared = std::max<int64_t>(chosen - pair[0].ids.begin(), 1);
  if (shared >= std::min(std::ssize(pair[0].ids), std::ssize(pair[1].ids))) {
    return {EncodedRecord{.remarks = {"left out, since the two answers do not differ"}}};
  }
  for (EncodedRecord& record : pair) {
    record.labels = record.ids;
    std::fill_n(record.labels.begin(), shared, ignore_index);
  }
  return pair;
}

}  // namespace troupe::lm
