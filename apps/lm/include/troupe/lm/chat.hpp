#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe::lm {

struct Message {
  std::string role;  ///< "system", "user" or "assistant".
  std::string content;
};

/// A stretch of text, and whether the loss covers it.
struct Passage {
  std::string text;
  bool learned = false;
};

/// How a conversation is written out for a model.
struct ChatTemplate {
  enum class Style : uint8_t { chatml, llama3 };

  Style style = Style::chatml;
  std::string start;            ///< Before everything: the BOS token, or nothing.
  std::string default_system;   ///< For a conversation that has no system message.
  std::string system_preamble;  ///< Before the system message, which is then never left out.

  /// Recognizes a model's Jinja template, which is not run. Gives nothing for another format.
  static std::optional<ChatTemplate> recognize(std::string_view jinja, std::string_view bos);

  /// The token that ends a turn.
  std::string_view turn_end() const;

  /// The assistant's turns are learned, each with its `turn_end`. With `open`, the text ends where
  /// the assistant's next turn begins.
  std::vector<Passage> render(std::vector<Message> messages, bool open = false) const;
};

}  // namespace troupe::lm
