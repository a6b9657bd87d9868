#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "troupe/lm/chat.hpp"
#include "troupe/lm/tokenizer.hpp"

namespace troupe::lm {

/// How a model reads and writes text. By default its tokens are bytes, and a NUL ends a text.
/// Any thread may use a const one.
struct TextFormat {
  Tokenizer tokenizer;
  std::optional<int64_t> eos = 0;
  /// Where generation ends: at `eos`, at any other that the model names, and at a turn's end.
  Ids stops{0};
  std::optional<ChatTemplate> chat;
  bool chat_is_assumed = false;  ///< The model has the tokens for `chat`, but no template.

  /// From a model's folder; what an adapter's folder lacks comes from that of its `base`. Throws an
  /// `InputError` for a tokenizer that is not supported.
  static TextFormat read(const std::filesystem::path& folder,
                         const std::filesystem::path& base = {});

  /// These throw an `InputError` if the model has none.
  int64_t required_eos() const;
  const ChatTemplate& required_chat() const;
};

}  // namespace troupe::lm
