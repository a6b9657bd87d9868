#pragma once

#include <cstddef>
#include <vector>

#include <nlohmann/json.hpp>

namespace troupe::lm {

/// A template shows the order of keys, as in a tool's parameters.
using OrderedJson = nlohmann::ordered_json;

/// Finding each answer takes renderings of all before it, so the time grows with the square of
/// this.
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

}  // namespace troupe::lm
