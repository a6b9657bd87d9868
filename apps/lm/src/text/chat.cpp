#include "troupe/lm/chat.hpp"

#include <utility>

#include <fmt/format.h>

#include "text/pattern.hpp"
#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

/// The text of a Jinja string, without its escapes.
std::string unescape(std::string_view literal) {
  std::string text;
  for (size_t i = 0; i < literal.size(); ++i) {
    const bool escaped = literal[i] == '\\' && i + 1 < literal.size();
    if (escaped) ++i;
    text += escaped && literal[i] == 'n' ? '\n' : literal[i];
  }
  return text;
}

/// The first match of `expression` in `jinja`, or nothing.
std::string literal_in(std::string_view jinja, std::string_view expression) {
  const auto match = Pattern(expression).find(jinja, 0);
  return match ? unescape(jinja.substr(match->begin, match->end - match->begin)) : "";
}

/// Whether a ChatML template trims messages, or writes the EOS token.
bool alters_turns(std::string_view jinja) {
  return Pattern(R"(\b(?:trim|[lr]?strip|eos_token)\b)").find(jinja, 0).has_value();
}

/// Whether it opens a system turn with something other than a message, or makes such a message up.
bool has_own_system_message(std::string_view jinja) {
  const Pattern turn(
      R"(<\|im_start\|>system(?!(?:\n|\\n)['"]?\s*(?:[+~]|\{\{-?)\s*\w[\w\[\].'"]*content))");
  const Pattern message(R"(['"]role['"]\s*:\s*['"]system)");
  return turn.find(jinja, 0).has_value() || message.find(jinja, 0).has_value();
}

}  // namespace

std::optional<ChatTemplate> ChatTemplate::recognize(std::string_view jinja, std::string_view bos) {
  const auto has = [&](std::string_view text) { return jinja.find(text) != std::string::npos; };
  // These look alike, but write turns in ways of their own.
  if (has("<think>") || has("<|im_sep|>")) return {};

  ChatTemplate chat{.start = std::string(has("bos_token") ? bos : "")};
  if (has("<|im_start|>") && has("<|im_end|>")) {
    // A system turn that is all one literal, and not pieced together from the messages.
    chat.default_system =
        literal_in(jinja, R"(<\|im_start\|>system(?:\n|\\n)\K[^'"{<][^{<+~]*(?=<\|im_end\|>))");
    if (alters_turns(jinja) || (chat.default_system.empty() && has_own_system_message(jinja)))
      return {};
    return chat;
  }
  if (!has("<|start_header_id|>") || !has("<|eot_id|>")) return {};
  chat.style = Style::llama3;
  // From Llama 3.1 on. The date is the one that the template falls back on, so that runs repeat.
  if (const auto cutoff = literal_in(jinja, R"(Cutting Knowledge Date: [\w ]+)"); !cutoff.empty()) {
    chat.system_preamble = fmt::format("{}\nToday Date: {}\n\n", cutoff,
                                       literal_in(jinja, R"(date_string = ["']\K[\w ]+)"));
  }
  return chat;
}

std::string_view ChatTemplate::turn_end() const {
  return style == Style::chatml ? "<|im_end|>" : "<|eot_id|>";
}

std::vector<Passage> ChatTemplate::render(std::vector<Message> messages, bool open) const {
  const bool is_chatml = style == Style::chatml;
  const auto header = [&](std::string_view role) {
    return is_chatml ? fmt::format("<|im_start|>{}\n", role)
                     : fmt::format("<|start_header_id|>{}<|end_header_id|>\n\n", role);
  };
  const bool has_system = !messages.empty() && messages[0].role == "system";
  if (!has_system && !(default_system.empty() && system_preamble.empty())) {
    messages.insert(messages.begin(), {"system", default_system});
  }

  std::vector<Passage> passages{{start}};
  for (std::string_view preamble = system_preamble; const auto& [role, content] : messages) {
    passages.back().text += header(role);
    const std::string body = fmt::format("{}{}{}", std::exchange(preamble, {}),
                                         is_chatml ? content : trim(content), turn_end());
    if (role == "assistant") {
      passages.insert(passages.end(), {{body, true}, {}});
    } else {
      passages.back().text += body;
    }
    if (is_chatml) passages.back().text += '\n';
  }
  if (open) passages.back().text += header("assistant");
  return passages;
}

}  // namespace troupe::lm
