// Finds the assistant's turns in a conversation's text, for any template.
//
// The first messages alone need not render as the start of the whole: Qwen3 drops earlier turns'
// reasoning, and Mistral moves the system message to the last question. So each message gets a
// marker at its end, and renderings are compared only from a marker on:
//
//   whole          ...
//   Parking?[0]<|im_end|>\n<|im_start|>assistant\nBehind.[1]<|im_end|>\n<|im_start|>... before,
//   open   ... Parking?[0]<|im_end|>\n<|im_start|>assistant\n up to the turn ...
//   Behind.[1]<|im_end|>\n
//                                                                     ^ begin   ^ said       ^ end
//
// A marker that does not show in the whole tells that the template has left its message out.

#include "chat/turns.hpp"

#include <algorithm>
#include <map>

#include "text/unicode.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

constexpr size_t nowhere = std::string::npos;

/// Letters and digits, which no template escapes.
struct Marker {
  static constexpr std::string_view stem = "zq9mk";
  static constexpr size_t size = stem.size() + 5;
  enum Part : char { content = 'c', call = 't' };

  static std::string of(size_t message, Part part) {
    return fmt::format("{}{}{:04}", stem, static_cast<char>(part), message);
  }
};

std::string_view content_of(const OrderedJson& message) {
  const OrderedJson& content = message.at("content");
  return content.is_string() ? content.get_ref<const std::string&>() : std::string_view();
}

/// Null if `message` calls no tool.
template <class Message>
auto* last_tool_name(Message& message) {
  decltype(&message) name = nullptr;
  if (const auto calls = message.find("tool_calls"); calls != message.end() && !calls->empty()) {
    auto& call = calls->back().contains("function") ? calls->back().at("function") : calls->back();
    if (call.contains("name") && call.at("name").is_string()) name = &call.at("name");
  }
  return name;
}

OrderedJson with_markers(OrderedJson messages) {
  for (size_t i = 0; OrderedJson & message : messages) {
    // Before any final white space, which a template may trim.
    if (const size_t end = trim_right(content_of(message)).size(); end > 0) {
      message["content"].get_ref<std::string&>().insert(end, Marker::of(i, Marker::content));
    }
    if (OrderedJson* name = last_tool_name(message)) {
      name->get_ref<std::string&>() += Marker::of(i, Marker::call);
    }
    ++i;
  }
  return messages;
}

/// A rendering without its markers, and where each first stood.
struct MarkedText {
  std::string text;
  std::map<std::string, size_t, std::less<>> markers;

  static MarkedText parse(std::string_view marked) {
    MarkedText result;
    for (size_t at = 0; (at = marked.find(Marker::stem)) != nowhere;) {
      result.text += marked.substr(0, at);
      result.markers.emplace(marked.substr(at, Marker::size), result.text.size());
      marked.remove_prefix(std::min(at + Marker::size, marked.size()));
    }
    result.text += marked;
    return result;
  }

  size_t find(const std::string& marker) const {
    const auto found = markers.find(marker);
    return found == markers.end() ? nowhere : found->second;
  }

  /// The later of a message's markers; empty if it has none here.
  std::string last_marker(size_t message) const {
    std::string last;
    for (const Marker::Part part : {Marker::content, Marker::call}) {
      const std::string marker = Marker::of(message, part);
      if (find(marker) != nowhere && (last.empty() || find(marker) > find(last))) last = marker;
    }
    return last;
  }
};

class TurnFinder {
 public:
  TurnFinder(const ChatRenderer& renderer, const Conversation& conversation,
             const std::string& text)
      : renderer_(&renderer),
        conversation_(&conversation),
        messages_(with_markers(conversation.messages)),
        marked_(try_render(messages_.size(), Ending::closed)) {
    if (marked_ && marked_->text == text) {
      whole_ = *marked_;
    } else {  // The template acts on how a message ends, so the markers changed its course.
      whole_ = {text};
      messages_ = conversation.messages;
    }
  }

  /// Whether the template writes that part of a message at all.
  bool shows(size_t message, Marker::Part part) const {
    return !marked_ || marked_->find(Marker::of(message, part)) != nowhere;
  }

  Turn find(size_t message) const {
    const std::string own = whole_.last_marker(message);
    std::string earlier;
    for (size_t i = message; earlier.empty() && i-- > 0;) earlier = whole_.last_marker(i);

    Turn turn;
    turn.begin = agreement(message, Ending::open, earlier).value_or(nowhere);
    turn.said = own.empty() ? turn.begin : whole_.find(own);
    if (turn.begin == nowhere) turn.begin = start_of_content(message, turn.said);
    if (turn.begin == nowhere || turn.begin > turn.said) refuse(message);
    turn.end = message + 1 == messages_.size()
                   ? whole_.text.size()
                   : agreement(message + 1, Ending::closed, own.empty() ? earlier : own)
                         .value_or(turn.said);
    // Without markers, renderings that part ways early would cut the answer short.
    if (own.empty() && !covers_content(turn, message)) refuse(message);
    return turn;
  }

 private:
  /// Nothing, if the template refuses the first `count` messages.
  std::optional<MarkedText> try_render(size_t count, Ending ending) const try {
    const OrderedJson first(messages_.begin(), messages_.begin() + static_cast<ptrdiff_t>(count));
    return MarkedText::parse(renderer_->render(first, conversation_->variables, ending).text);
  } catch (const InputError&) {
    return {};
  }

  /// Where in the whole text it parts from that of the first `count` messages, when the two are
  /// compared from `marker` on, or without a marker from their starts.
  std::optional<size_t> agreement(size_t count, Ending ending, const std::string& marker) const {
    const std::optional<MarkedText> part = count > 0 ? try_render(count, ending) : std::nullopt;
    if (!part) return {};
    const bool is_anchored = part->find(marker) != nowhere;
    const auto rest = [&](const MarkedText& marked) {
      return std::string_view(marked.text).substr(is_anchored ? marked.find(marker) : 0);
    };
    const std::string_view ours = rest(whole_);
    const size_t left = ours.end() - std::ranges::mismatch(ours, rest(*part)).in1;
    return character_start(whole_.text, whole_.text.size() - left);
  }

  size_t start_of_content(size_t message, size_t end) const {
    const std::string_view content = trim(content_of(conversation_->messages[message]));
    return content.empty() || end == nowhere ? nowhere
                                             : whole_.text.rfind(content, end - content.size());
  }

  bool covers_content(const Turn& turn, size_t message) const {
    std::string_view content = content_of(conversation_->messages[message]);
    if (content.empty() || !shows(message, Marker::content)) return true;
    if (const size_t at = content.rfind("</think>"); at != nowhere) {
      content.remove_prefix(at + std::string_view("</think>").size());
    }
    const size_t at = whole_.text.find(trim(content), turn.begin);
    return at != nowhere && at + trim(content).size() <= turn.end;
  }

  [[noreturn]] static void refuse(size_t message) {
    throw InputError(
        "it is not clear where the chat template writes message {}; give a --chat-template that "
        "has {{% generation %}} and {{% endgeneration %}} around the assistant's turns",
        message + 1);
  }

  const ChatRenderer* renderer_;
  const Conversation* conversation_;
  OrderedJson messages_;
  std::optional<MarkedText> marked_;
  MarkedText whole_;
};

std::string_view reasoning_of(const OrderedJson& message) {
  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
    const auto found = message.find(key);
    if (found != message.end() && found->is_string())
      return trim(found->get_ref<const std::string&>());
  }
  constexpr std::string_view opening = "<think>";
  const std::string_view content = content_of(message);
  const size_t begin = content.find(opening);
  const size_t end = content.find("</think>", begin);
  if (end == nowhere) return {};
  return trim(content.substr(begin + opening.size(), end - begin - opening.size()));
}

std::vector<Omission> find_omissions(const TurnFinder& finder, const Conversation& conversation,
                                     std::string_view text) {
  std::vector<Omission> omissions;
  const OrderedJson& messages = conversation.messages;
  for (size_t i = 0; i < messages.size(); ++i) {
    const bool calls = last_tool_name(messages[i]) != nullptr;
    if (calls && !finder.shows(i, Marker::call)) omissions.push_back({"tool calls"});
    if (!trim(content_of(messages[i])).empty() && !finder.shows(i, Marker::content)) {
      const std::string role = messages[i].at("role");
      omissions.push_back(calls ? Omission{"the text beside a tool call", false}
                                : Omission{fmt::format("{} messages", role)});
    }
    if (conversation.learned[i] && text.find(reasoning_of(messages[i])) == nowhere) {
      // A model that drops earlier reasoning does so when it is used, too.
      const bool is_last = i + 1 == messages.size();
      omissions.push_back(
          {is_last ? "the last turn's reasoning" : "earlier turns' reasoning", is_last});
    }
  }
  return omissions;
}

bool writes_variable(const ChatRenderer& renderer, const Conversation& conversation,
                     const char* name, const std::string& text) try {
  OrderedJson others = conversation.variables;
  others[name] = nullptr;
  return renderer.render(conversation.messages, others).text != text;
} catch (const InputError&) {
  return true;
}

}  // namespace

RenderedConversation render_turns(const ChatRenderer& renderer, const Conversation& conversation) {
  const OrderedJson& messages = conversation.messages;
  const auto [text, generations] = renderer.render(messages, conversation.variables);
  const TurnFinder finder(renderer, conversation, text);
  RenderedConversation result{text, {}, find_omissions(finder, conversation, text)};
  for (const char* name : {"tools", "documents"}) {
    if (!conversation.variables.contains(name)) continue;
    if (!writes_variable(renderer, conversation, name, text)) result.omissions.push_back({name});
  }

  std::vector<size_t> answers;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].at("role") == "assistant") answers.push_back(i);
  }
  const auto is_learned = [&](size_t message) -> bool { return conversation.learned[message]; };
  const bool learns_all = std::ranges::all_of(answers, is_learned);
  if (!generations.empty() && (learns_all || generations.size() == answers.size())) {
    for (size_t i = 0; i < generations.size(); ++i) {
      const auto [begin, end] = generations[i];
      if (learns_all || is_learned(answers[i])) result.learned.push_back({begin, begin, end, true});
    }
    return result;
  }
  for (const size_t message : answers) {
    if (is_learned(message)) result.learned.push_back(finder.find(message));
  }
  return result;
}

}  // namespace troupe::lm
