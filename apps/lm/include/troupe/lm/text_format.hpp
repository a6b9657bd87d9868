#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "troupe/lm/chat.hpp"
#include "troupe/lm/tokenizer.hpp"

namespace troupe::lm {

/// The text of each special token, by names such as "bos_token".
using SpecialTokens = std::map<std::string, std::string>;

/// How a model reads and writes text. By default its tokens are bytes, and a NUL ends a text. Any
/// thread may use a const `TextFormat`.
struct TextFormat {
  Tokenizer tokenizer;
  std::optional<int64_t> eos = 0;
  /// `eos`, and any other token that the model's files name as an end of sequence.
  Ids named_stops{0};
  SpecialTokens special_tokens;
  /// The model's own template, or else the built-in template that suits its tokens.
  ChatTemplate chat = ChatTemplate::plain();
  /// The local time that a template's `strftime_now` gives. Without a time, that function is
  /// undefined.
  std::optional<std::tm> chat_time;

  /// Reads a model's folder. Files that an adapter's folder lacks come from the folder of its
  /// `base`. Throws an `InputError` for a tokenizer that is not supported.
  static TextFormat read(const std::filesystem::path& folder,
                         const std::filesystem::path& base = {});

  /// Replaces `chat` by a Jinja file, or by one of "chatml", "llama3" and "plain".
  void use_template(const std::string& file_or_name);

  /// `eos`; throws an `InputError` if the model has none.
  int64_t required_eos() const;
  /// Where generation ends: at the named stops, and at `turn_end`.
  Ids stops() const;

  // These two run the template. An `InputError` gives its line.

  /// The token that ends the assistant's turns, if there is one.
  std::optional<int64_t> turn_end() const;
  /// Renders `messages`, up to where the assistant's answer begins. `variables` is a JSON object
  /// for the template, such as `{"enable_thinking": false}`.
  std::string chat_prompt(const std::vector<Message>& messages,
                          std::string_view variables = "{}") const;
};

/// Decodes `bytes` to UTF-8 text, as a file with those contents would be. `name` is for the message
/// of an `InputError`.
std::string decode_text(const std::string& name, std::string bytes);

}  // namespace troupe::lm
