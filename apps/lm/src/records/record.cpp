#include "records/record.hpp"

#include <algorithm>
#include <set>

#include <fmt/ranges.h>

#include "records/messages.hpp"
#include "text/json.hpp"
#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

[[noreturn]] void refuse_key(const std::string& key, std::string_view cause) {
  throw InputError("{}; to do without {}, pass --columns ignore={}", cause, key, key);
}

/// A table has its numbers and its truth values as text.
std::string spelling_of(const Row& value) {
  return value.is_string() ? folded(value.get_ref<const std::string&>()) : value.dump();
}

/// Refuses keys that change what a record means in ways that Troupe does not support.
void refuse_unsupported(const std::string& key, const Row& value, bool is_text) {
  static const std::set<std::string> media{"image", "images", "audio", "audios", "video", "videos"};
  static const std::set<std::string> ones{"1", "1.0", "1,0", "1.00", "true"};
  static const std::set<std::string> noes{"0", "0.0", "false", "no", "n"};
  const std::string name = folded(key);
  if (is_blank(value)) return;
  const bool is_switch = name == "train" || (name == "label" && !is_text);
  if ((name == "weight" && !ones.contains(spelling_of(value))) ||
      (is_switch && noes.contains(spelling_of(value)))) {
    refuse_key(key, fmt::format("{} is {}, but every record counts the same", key, value.dump()));
  }
  if (media.contains(name) && !is_text) refuse_key(key, "only text can be learned");
}

/// Whether a field can make a record by itself or in a pair, as opposed to only adding to a record.
bool is_main(Field field) {
  using enum Field;
  return field == text || field == prompt || field == completion || field == messages ||
         field == user || field == assistant;
}

/// A row's values, by the `Field` that each stands for. Each value is taken at most once, and
/// `finish` checks the values that are left.
class Fields {
 public:
  Fields(const Row& row, const Columns& columns) : row_(&row), columns_(&columns) {
    for (const auto& [key, value] : row.items()) {
      const std::optional<Field> field = columns.field_of(key);
      if (field == Field::ignored) continue;
      if (value.is_null()) {
        if (field && is_main(*field)) null_key_ = key;
      } else if (field) {
        add(*field, {key, &value, columns.is_named(key)});
      } else {
        unused_.push_back({key, &value});
      }
    }
  }

  const Columns& columns() const { return *columns_; }
  /// The key of a main field that is null, as an empty cell is in Parquet; or else empty.
  const std::string& null_key() const { return null_key_; }

  bool has(Field field) const { return cells_.contains(field); }
  /// A table has every column in every row, so an empty cell counts as absent.
  bool fills(Field field) const { return has(field) && !is_blank(*cells_.at(field).value); }
  bool is_named(Field field) const { return has(field) && cells_.at(field).is_named; }
  const Row& peek(Field field) const { return *cells_.at(field).value; }

  /// The first of `choices` that the user has named, or else that is filled, or else that is there.
  std::optional<Field> first_of(std::initializer_list<Field> choices) const {
    for (const auto holds : {&Fields::is_named, &Fields::fills, &Fields::has}) {
      for (const Field field : choices) {
        if ((this->*holds)(field)) return field;
      }
    }
    return {};
  }

  const Row& take(Field field) {
    const Cell cell = cells_.extract(field).mapped();
    used_.push_back(cell.key);
    if (cell.is_named && is_main(field)) is_form_chosen_ = true;
    return *cell.value;
  }

  std::string take_text(Field field) {
    const Row& value = take(field);
    if (value.is_number_integer() && field != Field::text) return value.dump();
    if (!value.is_string()) refuse_value(used_.back(), value, "a string");
    return value;
  }

  Row take_structure(Field field) {
    const Row& value = take(field);
    return within(used_.back(), [&] { return structure_in(value); });
  }

  [[noreturn]] void refuse_form() const {
    std::vector<std::string> keys;
    for (const auto& [key, value] : row_->items()) {
      if (keys.size() < 12) keys.push_back(key.substr(0, 40));
    }
    std::string advice = "say which is which, as in --columns question=NAME,answer=NAME";
    for (const auto& [column, field] : columns_->named()) {
      if (is_main(field) && !has(field))
        advice = fmt::format("--columns names {}, which it lacks", column);
    }
    throw InputError(
        "a record needs text, or messages, or prompt and completion, or question and answer, and "
        "this has {}; {}",
        keys.empty() ? "no keys" : fmt::to_string(fmt::join(keys, ", ")), advice);
  }

  /// The user has said which form the record has, so the keys of other forms do not matter.
  void choose_form() { is_form_chosen_ = true; }

  /// Checks the keys that were not taken. A known key may be left over only if it repeats what
  /// `record` has, or belongs to a form other than the one that the user chose.
  void finish(Record& record) && {
    for (const auto& [field, cell] : cells_) {
      if (is_blank(*cell.value)) continue;
      const bool is_of_other_form =
          is_form_chosen_ && !cell.is_named && (is_main(field) || record.form == RecordForm::text);
      // A "user" key beside a text or a conversation names its author.
      const bool is_author = folded(cell.key) == "user";
      if (!is_of_other_form && !is_author && !repeats(field, *cell.value, record))
        refuse_leftover(cell, field, record);
      record.ignored_keys.push_back(cell.key);
    }
    for (const Cell& cell : unused_) {
      refuse_unsupported(cell.key, *cell.value, record.form == RecordForm::text);
      record.ignored_keys.push_back(cell.key);
    }
    record.used_keys = std::move(used_);
  }

 private:
  struct Cell {
    std::string key;
    const Row* value = nullptr;
    bool is_named = false;
  };

  /// Whether `value` only repeats the conversation, as the formatted `text` of Alpaca's records
  /// does, or the `prompt` beside UltraChat's messages.
  static bool repeats(Field field, const Row& value, const Record& record) {
    if (!value.is_string()) return false;
    const std::string_view text = trim(value.get_ref<const std::string&>());
    const OrderedJson& messages = record.conversation.messages;
    for (const OrderedJson& message : messages) {
      if (!message.at("content").is_string()) continue;
      const std::string_view content = trim(message.at("content").get_ref<const std::string&>());
      if (content == text) return true;
      if (field == Field::text && &message == &messages.back())
        return text.find(content) != std::string::npos;
    }
    return false;
  }

  void add(Field field, Cell cell) {
    if (!has(field)) {
      cells_.emplace(field, std::move(cell));
      return;
    }
    Cell& kept = cells_.at(field);
    if (cell.is_named == kept.is_named ? is_blank(*kept.value) : cell.is_named)
      std::swap(kept, cell);
    if (kept.is_named == cell.is_named && !is_blank(*cell.value) && *cell.value != *kept.value) {
      refuse_key(cell.key, fmt::format("it has both {} and {}", kept.key, cell.key));
    }
    unused_.push_back(std::move(cell));
  }

  [[noreturn]] void refuse_leftover(const Cell& cell, Field field, const Record& record) const {
    if (record.form == RecordForm::completion && !is_main(field)) {
      throw InputError(
          "{0} and {1} are raw text, which has no place for {2}; pass --columns "
          "user={0} to make them a conversation, or --columns ignore={2}",
          used_.at(0), used_.at(1), cell.key);
    }
    refuse_key(cell.key, fmt::format("it has both {} and {}", used_.back(), cell.key));
  }

  const Row* row_;
  const Columns* columns_;
  std::map<Field, Cell> cells_;
  std::vector<Cell> unused_;  // Unknown keys, and second keys for one field.
  std::vector<std::string> used_;
  std::string null_key_;
  bool is_form_chosen_ = false;
};

void take_question(Fields& fields, Field field, Conversation& conversation) {
  if (fields.peek(field).is_array()) {
    add_messages(conversation, fields.take(field), fields.columns(), false);
    return;
  }
  std::string question = fields.take_text(field);
  if (fields.fills(Field::input)) {
    question += (question.empty() ? "" : "\n\n") + fields.take_text(Field::input);
  }
  add_message(conversation, "user", question);
}

void take_answer(Fields& fields, Field field, Conversation& conversation) {
  if (fields.peek(field).is_array()) {
    add_messages(conversation, fields.take(field), fields.columns(), true);
    return;
  }
  add_message(conversation, "assistant", fields.take_text(field));
  if (fields.fills(Field::reasoning)) {
    conversation.messages.back()["reasoning_content"] = fields.take_text(Field::reasoning);
  }
}

/// The system message, and the template's variables.
void take_context(Fields& fields, Conversation& conversation) {
  if (fields.fills(Field::system) && conversation.messages.front().at("role") != "system") {
    conversation.messages.insert(
        conversation.messages.begin(),
        OrderedJson{{"role", "system"}, {"content", fields.take_text(Field::system)}});
    conversation.learned.insert(conversation.learned.begin(), false);
  }
  if (fields.fills(Field::template_options)) {
    conversation.variables = fields.take_structure(Field::template_options);
    if (!conversation.variables.is_object()) {
      refuse_value("chat_template_kwargs", conversation.variables, "an object");
    }
  }
  for (const auto& [field, name] :
       {std::pair(Field::tools, "tools"), {Field::documents, "documents"}}) {
    if (!fields.fills(field)) continue;
    const Row list = fields.take_structure(field);
    if (!list.is_array()) refuse_value(name, list, "a list");
    if (!list.empty()) conversation.variables[name] = list;
  }
}

Conversation take_conversation(Fields& fields, std::optional<Field> question,
                               std::optional<Field> answer) {
  Conversation conversation;
  if (fields.fills(Field::history))
    add_history(conversation, fields.take_structure(Field::history), fields.columns());
  if (question && answer) {
    take_question(fields, *question, conversation);
    take_answer(fields, *answer, conversation);
  } else {
    add_messages(conversation, fields.take_structure(Field::messages), fields.columns(), true);
  }
  const auto is_answer = [](const OrderedJson& message) {
    return message.at("role") == "assistant";
  };
  if (std::ranges::none_of(conversation.messages, is_answer)) {
    throw InputError("no message is the assistant's, so there is nothing to learn");
  }
  take_context(fields, conversation);
  return conversation;
}

}  // namespace

Record parse_record(const Row& row, const Columns& columns, bool prefers_text) {
  using enum Field;
  Fields fields(row, columns);
  const std::optional<Field> question = fields.first_of({user, prompt, input});
  const std::optional<Field> answer = fields.first_of({assistant, completion});
  // The field that is learned decides the form. An answer counts only beside a question.
  std::optional<Field> learned = question && answer ? fields.first_of({messages, *answer, text})
                                                    : fields.first_of({messages, text});
  if (prefers_text && fields.fills(text)) {
    learned = text;
    fields.choose_form();
  }
  if (!learned && !fields.null_key().empty()) return {.lacks = fields.null_key().substr(0, 40)};
  if (!learned) fields.refuse_form();

  Record record;
  if (learned == text) {
    record.text = fields.take_text(text);
  } else if (learned == completion && question == prompt && !fields.peek(prompt).is_array() &&
             !fields.peek(completion).is_array()) {
    record.form = RecordForm::completion;
    record.text = fields.take_text(prompt);
    record.completion = fields.take_text(completion);
  } else {
    record.form = RecordForm::conversation;
    record.conversation =
        take_conversation(fields, question, learned == messages ? std::nullopt : answer);
    // The question may be blank, as it is under a merged cell of a spreadsheet.
    const OrderedJson& turns = record.conversation.messages;
    if (learned != messages && turns.size() == 2 && is_blank(turns[0].at("content")))
      record.lacks = "question";
  }
  std::move(fields).finish(record);
  return record;
}

Record parse_prompt(const Row& row, const Columns& columns, bool as_chat) {
  using enum Field;
  Fields fields(row, columns);
  const std::optional<Field> question = fields.first_of({messages, user, prompt, input, text});
  if (!question || !fields.fills(*question)) {
    throw InputError(
        "it has no prompt, question, messages or text; if another column holds that, say so, as in "
        "--columns question=NAME");
  }
  Record record;
  // The record's answer decides the form, as it does in training.
  const std::optional<Field> answer = fields.first_of({assistant, completion, chosen});
  const bool has_turn = answer && (answer == assistant || fields.peek(*answer).is_structured());
  const bool is_raw =
      (question == text || (question == prompt && !has_turn)) && !fields.peek(*question).is_array();
  const auto is_filled = [&](Field field) { return fields.fills(field); };
  if (is_raw && !as_chat && std::ranges::none_of(std::array{system, history, input}, is_filled)) {
    record.text = fields.take_text(*question);
    return record;
  }
  record.form = RecordForm::conversation;
  Conversation& conversation = record.conversation;
  if (fields.fills(history)) add_history(conversation, fields.take_structure(history), columns);
  if (question == messages) {
    add_messages(conversation, fields.take_structure(messages), columns, false);
  } else {
    take_question(fields, *question, conversation);
  }
  OrderedJson& turns = conversation.messages;
  if (!turns.empty() && turns.back().at("role") == "assistant") turns.erase(turns.size() - 1);
  if (turns.empty()) throw InputError("it has no message to answer");
  take_context(fields, conversation);
  return record;
}

}  // namespace troupe::lm
