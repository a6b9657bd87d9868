#include "chat/conversation.hpp"

#include <array>

#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

constexpr std::array reasoning_keys{"reasoning_content", "reasoning", "thinking"};

/// Null if the message has none of the keys.
const std::string* keyed_reasoning(const OrderedJson& message) {
  for (const char* key : reasoning_keys) {
    const auto found = message.find(key);
    if (found != message.end() && found->is_string()) return found->get_ptr<const std::string*>();
  }
  return nullptr;
}

}  // namespace

std::string_view content_of(const OrderedJson& message) {
  const OrderedJson& content = message.at("content");
  return content.is_string() ? content.get_ref<const std::string&>() : std::string_view();
}

std::string_view reasoning_of(const OrderedJson& message) {
  if (const std::string* keyed = keyed_reasoning(message)) return trim(*keyed);
  constexpr std::string_view opening = "<think>";
  const std::string_view content = content_of(message);
  const size_t begin = content.find(opening);
  const size_t end = content.find("</think>", begin);
  if (end == std::string_view::npos) return {};
  return trim(content.substr(begin + opening.size(), end - begin - opening.size()));
}

Conversation with_empty_contents(Conversation conversation) {
  for (OrderedJson& message : conversation.messages) {
    if (message["content"].is_null()) message["content"] = "";
  }
  return conversation;
}

Conversation with_quoted_arguments(Conversation conversation) {
  for (OrderedJson& message : conversation.messages) {
    if (!message.contains("tool_calls")) continue;
    for (OrderedJson& call : message["tool_calls"]) {
      OrderedJson& arguments = call["function"]["arguments"];
      arguments = arguments.is_null() ? "{}" : arguments.dump();
    }
  }
  return conversation;
}

Conversation with_every_reasoning_key(Conversation conversation) {
  for (OrderedJson& message : conversation.messages) {
    if (keyed_reasoning(message) == nullptr) continue;
    const std::string reasoning = *keyed_reasoning(message);
    for (const char* key : reasoning_keys) message[key] = reasoning;
  }
  return conversation;
}

}  // namespace troupe::lm
