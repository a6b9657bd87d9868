#pragma once

#include <string>
#include <string_view>

#include "chat/conversation.hpp"

namespace troupe::lm {

/// Throws an `InputError` that says what `name` is, and what it must be.
[[noreturn]] void refuse_value(std::string_view name, const OrderedJson& value,
                               std::string_view wanted);

/// A list or an object, which a table's cell or a ShareGPT file holds as a string of JSON.
OrderedJson structure_in(const OrderedJson& value);

void add_message(Conversation& conversation, std::string_view role, const std::string& content);

/// Appends messages as OpenAI, ShareGPT or `transformers` spell them. With `may_learn`, the
/// assistant's are learned unless they say otherwise.
void add_messages(Conversation& conversation, const OrderedJson& messages, bool may_learn);

/// Appends pairs of a question and its answer, as the "history" of an Alpaca record has them.
void add_history(Conversation& conversation, const OrderedJson& pairs);

/// The same conversation as some templates need it: "" for a null content, and the arguments of
/// tool calls as strings of JSON if `quotes_arguments`.
Conversation respelled(Conversation conversation, bool quotes_arguments);

}  // namespace troupe::lm
