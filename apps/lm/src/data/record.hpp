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
  std::string text;  ///< Or the prompt.
  std::string completion;
  Conversation conversation;

  std::string lacks;  ///< As "question", for a row that is not filled in and is to be left out.
  std::vector<std::string> used_keys, ignored_keys;
};

/// Throws an `InputError` for a row of no known form, and for a key that bears on what is learned
/// and cannot be honoured. With `prefers_text`, a row that has a text is that text.
Record parse_record(const Row& row, const Columns& columns, bool prefers_text = false);

}  // namespace troupe::lm
