#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

namespace troupe::lm {

/// Keeps the order of keys, which shows in a template's output, as in a tool's parameters.
using OrderedJson = nlohmann::ordered_json;

/// Finding an answer takes renderings of all the messages before it, so the time to encode a
/// conversation grows with the square of its length.
inline constexpr size_t max_messages = 2000;

/// A conversation in the form that `apply_chat_template` takes.
struct Conversation {
  /// Each has a "role", and a "content" that is a string or null.
  OrderedJson messages = OrderedJson::array();
  /// "tools", "documents", and whatever else the template is to be given.
  OrderedJson variables = OrderedJson::object();
  /// For each message, whether the loss covers it.
  std::vector<bool> learned;
};

/// Empty if the message's content is null.
std::string_view content_of(const OrderedJson& message);
/// The message's reasoning, from any of the usual keys, or from <think> in the content.
std::string_view reasoning_of(const OrderedJson& message);

// Templates disagree on how a message is spelled. Each of these gives another spelling.

/// "" in place of a null content.
Conversation with_empty_contents(Conversation conversation);
/// A string of JSON in place of a tool call's arguments.
Conversation with_quoted_arguments(Conversation conversation);
/// The reasoning under each of the usual keys.
Conversation with_every_reasoning_key(Conversation conversation);

}  // namespace troupe::lm
