#pragma once

#include <string>
#include <vector>

#include "chat/renderer.hpp"

namespace troupe::lm {

/// One of the assistant's turns, as byte offsets into the whole conversation's text.
struct Turn {
  size_t begin = 0;
  size_t content_end = 0;  ///< The template's closing of the turn follows.
  size_t end = 0;          ///< It may lie before or past the token that ends the turn.
  size_t next = 0;         ///< Where the next message's content begins, if that is known.
  bool is_marked = false;  ///< The template gave these bounds itself, by {% generation %}.
};

/// A part of a conversation that the template leaves out of the text.
struct Omission {
  std::string what;  ///< As "tool calls".
  /// Whether leaving it out makes the model learn something other than the data says.
  bool is_essential = true;
};

struct RenderedConversation {
  std::string text;
  std::vector<Turn> learned;
  std::vector<Omission> omissions;
};

/// Renders `conversation` whole, and finds the turns that the loss covers.
RenderedConversation render_turns(const ChatRenderer& renderer, const Conversation& conversation);

}  // namespace troupe::lm
