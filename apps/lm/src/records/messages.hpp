#pragma once

// Converts messages as users' files have them into the form that `apply_chat_template` takes.

#include <string>
#include <string_view>

#include "chat/conversation.hpp"
#include "troupe/lm/columns.hpp"

namespace troupe::lm {

/// Throws an `InputError`: "NAME is VALUE, but must be WANTED".
[[noreturn]] void refuse_value(std::string_view name, const OrderedJson& value,
                               std::string_view wanted);

/// Null, white space, or an empty list or object.
bool is_blank(const OrderedJson& value);

/// `value`, or the JSON that it holds if it is a string, as a table's cell is.
OrderedJson structure_in(const OrderedJson& value);

// An assistant's message that says nothing is not learned.

void add_message(Conversation& conversation, std::string_view role, const std::string& content);
/// Without `may_learn`, the assistant's messages are only context.
void add_messages(Conversation& conversation, const OrderedJson& messages, const Columns& columns,
                  bool may_learn);
/// Takes messages, or pairs of a question and its answer.
void add_history(Conversation& conversation, const OrderedJson& pairs, const Columns& columns);

}  // namespace troupe::lm
