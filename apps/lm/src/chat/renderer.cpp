#include "chat/renderer.hpp"

#include <algorithm>

#include "text/unicode.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

decltype(auto) in_template(const TextFormat& format, const auto& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError("the chat template {}, {}", format.chat.name, error.what());
  }
}

jinja::Template compile_template(const TextFormat& format, std::string_view source) {
  return in_template(format, [&] { return jinja::Template(source); });
}

}  // namespace

ChatRenderer::ChatRenderer(const TextFormat& format)
    : format_(&format), template_(compile_template(format, format.chat.source)) {
  if (!format.chat.tool_source.empty()) {
    tool_template_ = compile_template(format, format.chat.tool_source);
  }
}

jinja::Rendering ChatRenderer::render(const OrderedJson& messages, const OrderedJson& variables,
                                      Ending ending) const {
  OrderedJson all{{"tools", nullptr}, {"documents", nullptr}};
  if (format_->eos) all["eos_token"] = format_->tokenizer.bytes_of(*format_->eos);
  for (const auto& [name, spelling] : format_->special_tokens) all[name] = spelling;
  all.update(variables);
  all["add_generation_prompt"] = ending == Ending::open;
  all["messages"] = messages;
  const jinja::Template& chosen =
      tool_template_ && !all["tools"].is_null() ? *tool_template_ : template_;
  return in_template(*format_, [&] { return chosen.render(all, format_->chat_time); });
}

// Tries an answer in the middle of a conversation first, since some templates put EOS after the
// last answer, and others end a turn only by beginning the next.
std::optional<int64_t> ChatRenderer::turn_end() const {
  constexpr std::string_view answer = "AnswerToProbeWith";
  constexpr std::string_view question = "QuestionToProbeWith";
  const OrderedJson asked{{"role", "user"}, {"content", question}};
  const OrderedJson answered{{"role", "assistant"}, {"content", answer}};
  const std::string text =
      render(OrderedJson::array({asked, answered, asked, answered}), OrderedJson::object()).text;

  const Tokenizer& tokenizer = format_->tokenizer;
  for (size_t at = text.find(answer); at != std::string::npos; at = text.find(answer, at)) {
    at += answer.size();
    const Ids after = tokenizer.encode(text.substr(at, text.find(question, at) - at));
    auto end = std::ranges::find_first_of(after, format_->named_stops);
    if (end == after.end()) {
      end = std::ranges::find_if(after, [&](int64_t id) {
        return tokenizer.is_added(id) && !trim(tokenizer.bytes_of(id)).empty();
      });
    }
    if (end != after.end()) return *end;
  }
  return {};
}

}  // namespace troupe::lm
