#pragma once

#include <cstdint>
#include <optional>

#include "chat/conversation.hpp"
#include "jinja/template.hpp"
#include "troupe/lm/text_format.hpp"

namespace troupe::lm {

/// An open rendering ends where the assistant's next turn begins.
enum class Ending : uint8_t { closed, open };

/// Runs a model's chat template with the variables that `transformers` gives it. An `InputError`
/// names the template and its line.
class ChatRenderer {
 public:
  /// `format` must outlive it.
  explicit ChatRenderer(const TextFormat& format);

  jinja::Rendering render(const OrderedJson& messages, const OrderedJson& variables,
                          Ending ending = Ending::closed) const;

  /// The token that follows an answer, found by rendering a sample conversation.
  std::optional<int64_t> turn_end() const;

 private:
  const TextFormat* format_;
  jinja::Template template_;
  std::optional<jinja::Template> tool_template_;
};

}  // namespace troupe::lm
