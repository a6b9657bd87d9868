#pragma once

#include <vector>

#include "chat/turns.hpp"

namespace troupe::lm {

struct EncodedConversation {
  Ids ids;
  Ids labels;  ///< Each id where the loss covers it, and otherwise `ignore_index`.
  std::vector<Omission> omissions;
  bool ends_turns = true;  ///< Whether each learned turn ends in an added token or a stop token.
};

/// Turns conversations into the ids of `apply_chat_template`, and labels for the assistant's turns.
class ChatEncoder {
 public:
  /// `format` must outlive it.
  explicit ChatEncoder(const TextFormat& format);

  EncodedConversation encode(const Conversation& conversation) const;

 private:
  const Tokenizer* tokenizer_;
  ChatRenderer renderer_;
  Ids stops_;
};

}  // namespace troupe::lm
