#include "text/records.hpp"

#include <algorithm>

#include "text/json.hpp"
#include "text/unicode.hpp"
#include "troupe/tensor/losses.hpp"

namespace troupe::lm {
namespace {

void extend(Record& record, const Ids& ids, bool learned) {
  for (const int64_t id : ids) {
    // Nothing comes before the first token to predict it from.
    record.labels.push_back(learned && !record.ids.empty() ? id : ignore_index);
    record.ids.push_back(id);
  }
}

/// A string, or a list of parts that are all text.
std::string content_of(const Json& message) {
  const Json& content = member(message, "content");
  if (!content.is_array()) return checked<std::string>("content", content);
  std::string text;
  for (const Json& part : content) {
    refuse_unless(part, "type", "text");
    text += required<std::string>(part, "text");
  }
  return text;
}

Message parse_message(const Json& json) {
  refuse_unless(json, "tool_calls", Json::array());
  refuse_unless(json, "weight", 1);
  const auto role = required<std::string>(json, "role");
  if (role != "system" && role != "user" && role != "assistant") {
    throw InputError("role is {}, but must be system, user or assistant", excerpt(role));
  }
  return {role, content_of(json)};
}

Record conversation_record(const Json& json, const TextFormat& format) {
  refuse_unless(json, "tools", Json::array());
  std::vector<Message> messages;
  for (const Json& message : list_member(json, "messages")) {
    messages.push_back(within(fmt::format("message {}", messages.size() + 1),
                              [&] { return parse_message(message); }));
  }
  if (std::ranges::count(messages, "assistant", &Message::role) == 0) {
    throw InputError("no message is the assistant's, so there is nothing to learn");
  }
  Record record;
  record.is_conversation = true;
  for (const auto& [text, learned] : format.required_chat().render(std::move(messages))) {
    extend(record, format.tokenizer.encode(text), learned);
  }
  return record;
}

// The prompt is encoded alone, as it will be when the model is asked.
Record completion_record(const Json& json, const TextFormat& format) {
  Record record;
  extend(record, format.tokenizer.prefix(), false);
  extend(record, format.tokenizer.encode(required<std::string>(json, "prompt")), false);
  Ids completion = format.tokenizer.encode(required<std::string>(json, "completion"));
  if (completion.empty() || completion.back() != format.required_eos()) {
    completion.push_back(format.required_eos());
  }
  extend(record, completion, true);
  if (record.ids.size() < 2) throw InputError("both the prompt and the completion are empty");
  return record;
}

Record text_record(const Json& json, const TextFormat& format) {
  if (!member(json, "prompt").is_null()) {
    throw InputError("it has both prompt and text; rename text to completion, or drop the prompt");
  }
  Ids ids = format.tokenizer.encode(required<std::string>(json, "text"));
  if (ids.empty()) return {};
  const Tokenizer& tokenizer = format.tokenizer;
  ids.insert(ids.begin(), tokenizer.prefix().begin(), tokenizer.prefix().end());
  ids.insert(ids.end(), tokenizer.suffix().begin(), tokenizer.suffix().end());
  if (ids.back() != format.required_eos()) ids.push_back(format.required_eos());
  return {ids};
}

Record parse_record(std::string_view line, const TextFormat& format) {
  if (line.starts_with('[') || line == "{") {
    throw InputError(
        "JSON Lines has one whole object on each line; convert the file with jq -c '.[]' if it "
        "is a list, and with jq -c . if not");
  }
  const Json json = parse_object(line, RepeatedKeys::refused);
  std::vector<std::string_view> kinds;
  for (const std::string_view key : {"text", "completion", "messages"}) {
    if (!member(json, key).is_null()) kinds.push_back(key);
  }
  if (kinds.size() > 1) throw InputError("it has both {} and {}; keep one", kinds[0], kinds[1]);
  if (kinds.empty()) {
    throw InputError("a record needs text, or prompt and completion, or messages, and this is {}",
                     excerpt(json));
  }
  if (kinds[0] == "text") return text_record(json, format);
  return kinds[0] == "messages" ? conversation_record(json, format)
                                : completion_record(json, format);
}

}  // namespace

void read_records(const std::filesystem::path& path, const TextFormat& format,
                  const std::function<void(const Record&)>& take) {
  int64_t number = 0;
  const auto read_line = [&](std::string_view line) {
    ++number;
    try {
      if (line.size() > max_line_bytes) throw InputError("it is over {} bytes", max_line_bytes);
      // Files that were joined with `cat` keep their byte-order marks.
      constexpr std::string_view mark = "\uFEFF";
      line = trim(line.starts_with(mark) ? line.substr(mark.size()) : line);
      if (!line.empty()) take(parse_record(line, format));
    } catch (const InputError& error) {
      // The parser saw only this line, and calls it the first.
      constexpr std::string_view own_count = "line 1, ";
      std::string cause = error.what();
      if (const size_t at = cause.find(own_count); at != std::string::npos) {
        cause.erase(at, own_count.size());
      }
      throw InputError("{}, line {}: {}", path.string(), number, cause);
    }
  };

  TextFile file(path);
  std::string text;
  for (size_t seen = 0; text.size() <= max_line_bytes && file.read(text); seen = text.size()) {
    size_t start = 0;
    for (size_t end = seen; (end = text.find('\n', end)) != std::string::npos; start = ++end) {
      read_line(std::string_view(text).substr(start, end - start));
    }
    text.erase(0, start);
  }
  read_line(text);
}

void read_document(const std::filesystem::path& path, const Tokenizer& tokenizer,
                   const std::function<void(const Ids&)>& take) {
  TextFile file(path);
  std::string text;
  int64_t line = 1;  // Of the start of `text`.
  take(tokenizer.prefix());
  for (size_t seen = 0; file.read(text); seen = text.size()) {
    const std::string_view piece(text.data(), tokenizer.find_cut(text, seen));
    take(tokenizer.encode(piece));
    line += std::ranges::count(piece, '\n');
    text.erase(0, piece.size());
    if (text.size() > max_line_bytes) {
      throw InputError("{}, line {}: a word is over {} bytes long", path.string(), line,
                       max_line_bytes);
    }
  }
  take(tokenizer.encode(text));
  take(tokenizer.suffix());
}

}  // namespace troupe::lm
