#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "chat/conversation.hpp"
#include "rows/rows.hpp"
#include "troupe/lm/corpus.hpp"

namespace troupe::lm {

/// What one row of a user's file asks a model to learn.
struct Record {
  RecordForm form = RecordForm::text;
  std::string text;  ///< The text, or a completion's prompt.
  std::string completion;
  Conversation conversation;

  std::string lacks;  ///< What an incomplete row lacks, such as "question". Such a row is left out.
  std::vector<std::string> used_keys, ignored_keys;
};

/// Throws an `InputError` for a row of no known form, and for a key that bears on what is learned
/// and cannot be honoured. With `prefers_text`, a row that has a text becomes a text record,
/// whatever else it has.
Record parse_record(const Row& row, const Columns& columns, bool prefers_text = false);

/// What a row asks a model: a text to continue, or a conversation without its last answer. With
/// `as_chat`, a text is a user's message.
Record parse_prompt(const Row& row, const Columns& columns, bool as_chat);

}  // namespace troupe::lm
