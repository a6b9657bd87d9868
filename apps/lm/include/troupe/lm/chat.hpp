#pragma once

#include <string>

namespace troupe::lm {

struct Message {
  std::string role;  ///< Such as "system", "user" or "assistant".
  std::string content;
};

/// How a conversation is written out for a model: a Jinja template, as `transformers` runs it.
struct ChatTemplate {
  std::string name;  ///< The template's file, or the name of a built-in template.
  std::string source;
  std::string tool_source;  ///< A few models have another template for conversations with tools.
  bool is_own = false;      ///< Whether it came with the model.

  /// "User:" and "Assistant:" in plain words, with EOS after each answer. It suits any tokenizer.
  static ChatTemplate plain();
};

}  // namespace troupe::lm
