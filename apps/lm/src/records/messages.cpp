#include "records/messages.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "rows/rows.hpp"
#include "text/json.hpp"
#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

/// ShareGPT's "function_call" stays, for `parse_message` to turn into a tool call.
std::string parse_role(const OrderedJson& role) {
  static const std::map<std::string, std::string> roles{
      {"system", "system"},       {"developer", "developer"},
      {"user", "user"},           {"human", "user"},
      {"assistant", "assistant"}, {"gpt", "assistant"},
      {"model", "assistant"},     {"function_call", "function_call"},
      {"tool", "tool"},           {"function", "tool"},
      {"observation", "tool"},    {"function_response", "tool"},
      {"ipython", "ipython"}};
  const auto found = role.is_string() ? roles.find(folded(role.get<std::string>())) : roles.end();
  if (found == roles.end()) refuse_value("role", role, "system, user, assistant or tool");
  return found->second;
}

/// As {"type": "text", "text": "..."}.
bool is_text_part(const OrderedJson& part) {
  if (!part.contains("text") || !part.at("text").is_string()) return false;
  const OrderedJson type = part.value("type", OrderedJson("text"));
  return type == "text" || type == "input_text" || type == "output_text";
}

/// A string, or a list of parts that are all text.
std::string parse_content(const OrderedJson& content) {
  if (content.is_string()) return content;
  if (!content.is_array()) refuse_value("content", content, "a string");
  std::string text;
  for (const OrderedJson& part : content) {
    if (!part.is_string() && !is_text_part(part)) refuse_value("a part of content", part, "text");
    text += (part.is_string() ? part : part.at("text")).get_ref<const std::string&>();
  }
  return text;
}

/// A tool's result may be any JSON, so a list counts as parts only if it has nothing but text.
std::string parse_result(const OrderedJson& content) {
  const auto is_only_text = [](const OrderedJson& part) {
    return is_text_part(part) && part.contains("type") &&
           std::ranges::count_if(part, std::not_fn(&OrderedJson::is_null)) == 2;
  };
  const bool has_parts =
      content.is_array() && !content.empty() && std::ranges::all_of(content, is_only_text);
  return content.is_string() || has_parts ? parse_content(content) : content.dump();
}

/// In the form {"type": "function", "function": {"name", "arguments"}}. OpenAI's files have the
/// arguments as a string of JSON, which a template would quote a second time.
OrderedJson parse_tool_calls(const OrderedJson& value) {
  OrderedJson calls = structure_in(value);
  if (!calls.is_array()) calls = OrderedJson::array({calls});
  for (OrderedJson& call : calls) {
    if (!call.contains("function")) call = {{"type", "function"}, {"function", call}};
    OrderedJson& function = call["function"];
    if (!function.contains("name") || !function["name"].is_string()) {
      refuse_value("a tool call", function, "an object with a name");
    }
    if (function.contains("arguments")) {
      OrderedJson& arguments = function["arguments"];
      arguments = is_blank(arguments)
                      ? OrderedJson::object()
                      : within("arguments", [&] { return structure_in(arguments); });
    }
  }
  return calls;
}

bool parse_switch(const std::string& key, const OrderedJson& value) {
  if (value.is_boolean()) return value;
  if (value != 0 && value != 1) refuse_value(key, value, "0, 1, true or false");
  return value == 1;
}

struct ParsedMessage {
  OrderedJson fields{{"role", nullptr}, {"content", nullptr}};
  bool is_learned = true;
};

/// Keys that mean nothing here are passed on, since the template may know them.
ParsedMessage collect_message_fields(const OrderedJson& json, const Columns& columns) {
  static const std::map<std::string, std::string> synonyms{{"role", "role"},
                                                           {"from", "role"},
                                                           {"content", "content"},
                                                           {"value", "content"},
                                                           {"tool_calls", "tool_calls"},
                                                           {"function_call", "tool_calls"}};
  static const std::set<std::string> switches{"weight", "train", "training", "loss", "loss_mask"};
  if (!json.is_object()) refuse_value("it", json, "an object with a role and a content");
  ParsedMessage message;
  for (const auto& [key, value] : json.items()) {
    const std::string name = folded(key);
    if (value.is_null() || (name == "tool_calls" && value.empty())) continue;
    if (columns.ignores_in_message(key)) continue;
    // A mask of 1 means "learn" to some tools, and "hide" to others.
    if (name == "mask" || name == "masked" || name == "train_detail") {
      throw InputError("{} is not supported; mark a whole message with \"train\": false", key);
    }
    if (switches.contains(name)) {
      if (!parse_switch(key, value)) message.is_learned = false;
      continue;
    }
    OrderedJson& field = message.fields[synonyms.contains(name) ? synonyms.at(name) : key];
    if (!field.is_null()) throw InputError("{} repeats another of its keys; keep one", key);
    field = value;
  }
  return message;
}

ParsedMessage parse_message(const OrderedJson& json, const Columns& columns) {
  ParsedMessage message = collect_message_fields(json, columns);
  OrderedJson& fields = message.fields;
  fields["role"] = parse_role(fields["role"]);
  if (fields["role"] == "function_call") {
    fields["role"] = "assistant";
    const OrderedJson calls = std::exchange(fields["content"], nullptr);
    fields["tool_calls"] = calls;
  }
  if (fields.contains("tool_calls")) fields["tool_calls"] = parse_tool_calls(fields["tool_calls"]);
  if (!fields["content"].is_null() || !fields.contains("tool_calls")) {
    const bool is_result = fields["role"] == "tool" || fields["role"] == "ipython";
    fields["content"] =
        is_result ? parse_result(fields["content"]) : parse_content(fields["content"]);
  }
  if (fields["role"] != "assistant") {
    if (json.contains("train") && json.at("train") == true &&
        !columns.ignores_in_message("train")) {
      throw InputError("train is true, but only the assistant's turns can be learned");
    }
    message.is_learned = false;
  }
  if (is_blank(fields["content"]) && !fields.contains("tool_calls") &&
      reasoning_of(fields).empty()) {
    message.is_learned = false;
  }
  return message;
}

void append_message(Conversation& conversation, OrderedJson message, bool is_learned) {
  if (conversation.messages.size() == max_messages) {
    throw InputError("a conversation may have {} messages at most", max_messages);
  }
  conversation.messages.push_back(std::move(message));
  conversation.learned.push_back(is_learned);
}

}  // namespace

void refuse_value(std::string_view name, const OrderedJson& value, std::string_view wanted) {
  throw InputError("{} is {}, but must be {}", name, value.dump(-1, ' ', true).substr(0, 60),
                   wanted);
}

bool is_blank(const OrderedJson& value) {
  return value.is_string() ? trim(value.get_ref<const std::string&>()).empty() : value.empty();
}

OrderedJson structure_in(const OrderedJson& value) {
  return value.is_string() ? parse_row_value(value.get_ref<const std::string&>()) : value;
}

void add_message(Conversation& conversation, std::string_view role, const std::string& content) {
  append_message(conversation, {{"role", role}, {"content", content}},
                 role == "assistant" && !trim(content).empty());
}

void add_messages(Conversation& conversation, const OrderedJson& messages, const Columns& columns,
                  bool may_learn) {
  if (!messages.is_array()) refuse_value("messages", messages, "a list");
  for (int number = 0; const OrderedJson& json : messages) {
    auto [fields, is_learned] =
        within(fmt::format("message {}", ++number), [&] { return parse_message(json, columns); });
    append_message(conversation, std::move(fields), may_learn && is_learned);
  }
}

void add_history(Conversation& conversation, const OrderedJson& pairs, const Columns& columns) {
  if (!pairs.is_array()) refuse_value("history", pairs, "a list");
  if (!pairs.empty() && pairs.front().is_object()) {
    add_messages(conversation, pairs, columns, true);
    return;
  }
  for (const OrderedJson& pair : pairs) {
    if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string()) {
      refuse_value("an entry of history", pair, "a question and its answer");
    }
    add_message(conversation, "user", pair[0]);
    add_message(conversation, "assistant", pair[1]);
  }
}

}  // namespace troupe::lm
