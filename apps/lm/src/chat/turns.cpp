// Finds the assistant's turns in a conversation's text, for any template.
//
// Rendering only the first messages need not give a prefix of the whole text: Qwen3 drops earlier
// turns' reasoning, and Mistral moves the system message to the last question. So each message gets
// a marker at its end, and renderings are compared only from a marker on. For message 1:
//
//   the whole               Parking?[0]<end><assistant>Behind.[1]<end><user>Thanks[2]<end>
//   message 0, open         Parking?[0]<end><assistant>
//   messages 0 and 1                                   Behind.[1]<end>
//                                                      ^         ^    ^     ^
//                                                  begin  content_end end   next
//
// If a marker is missing from the whole text, the template has left its message out.

#include "chat/turns.hpp"

#include <algorithm>
#include <map>
#include <ranges>

#include "text/unicode.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

constexpr size_t nowhere = std::string::npos;

/// A marker consists of letters and digits, which no template escapes.
struct Marker {
  static constexpr std::string_view stem = "zq9mk";
  static constexpr size_t size = stem.size() + 5;
  enum Part : char { content = 'c', call = 't' };

  static std::string of(size_t message, Part part) {
    return fmt::format("{}{}{:04}", stem, static_cast<char>(part), message);
  }
};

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

/// A rendering with its markers removed, and the offset at which each marker first stood.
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
    } else {  // The template depends on how a message ends, so the markers changed its output.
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
    turn.begin = after_generation_prompt(message, earlier, own);
    turn.content_end = own.empty() ? turn.begin : whole_.find(own);
    if (turn.begin == nowhere) turn.begin = start_of_content(message, turn.content_end);
    if (turn.begin == nowhere || turn.begin > turn.content_end) refuse(message);
    turn.end = whole_.text.size();
    if (message + 1 < messages_.size()) {
      const std::optional<MarkedText> closed = try_render(message + 1, Ending::closed);
      turn.end = closed ? divergence(*closed, own.empty() ? earlier : own).first : turn.content_end;
      const size_t next =
          start_of_content(message + 1, whole_.find(Marker::of(message + 1, Marker::content)));
      turn.next = next == nowhere ? 0 : next;
    }
    // Without markers, renderings that diverge early would cut the answer short.
    if (own.empty() && !covers_content(turn, message)) refuse(message);
    return turn;
  }

 private:
  /// Renders the first `count` messages. Empty if the template refuses them.
  std::optional<MarkedText> try_render(size_t count, Ending ending) const try {
    if (count == 0) return {};
    const OrderedJson first(messages_.begin(), messages_.begin() + static_cast<ptrdiff_t>(count));
    return MarkedText::parse(renderer_->render(first, conversation_->variables, ending).text);
  } catch (const InputError&) {
    return {};
  }

  /// Where the whole text and `part` first differ, in each of the two. They are compared from
  /// `marker` on, or from their starts if `part` lacks it.
  std::pair<size_t, size_t> divergence(const MarkedText& part, const std::string& marker) const {
    const bool is_anchored = part.find(marker) != nowhere;
    const auto rest = [&](const MarkedText& marked) {
      return marked.text | std::views::drop(is_anchored ? marked.find(marker) : 0);
    };
    const auto [in_whole, in_part] = std::ranges::mismatch(rest(whole_), rest(part));
    return {character_start(whole_.text, in_whole - whole_.text.begin()),
            in_part - part.text.begin()};
  }

  /// Where the template's opening of the assistant's turn ends. `earlier` and `own` are markers.
  size_t after_generation_prompt(size_t message, const std::string& earlier,
                                 const std::string& own) const {
    const std::optional<MarkedText> open = try_render(message, Ending::open);
    if (!open) return nowhere;
    const auto [in_whole, in_open] = divergence(*open, earlier);
    if (in_open == open->text.size()) return in_whole;
    const std::optional<MarkedText> closed = try_render(message, Ending::closed);
    if (!closed) return in_whole;
    const size_t prompt_start =
        std::ranges::mismatch(open->text, closed->text).in1 - open->text.begin();
    if (in_open > prompt_start) return in_whole;

    // The previous message ends differently when it is the last one, so search for the generation
    // prompt.
    const std::string_view prompt =
        std::string_view(open->text)
            .substr(std::min(open->text.find_first_not_of(" \n", prompt_start), open->text.size()));
    const std::string_view before_marker =
        std::string_view(whole_.text).substr(0, whole_.find(own));
    for (size_t length = prompt.size(); 2 * length > prompt.size(); --length) {
      const size_t at =
          before_marker.find(prompt.substr(0, length), in_whole - std::min(in_whole, length));
      if (at != nowhere) return character_start(whole_.text, at + length);
    }
    return in_whole;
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
      if (learns_all || is_learned(answers[i]))
        result.learned.push_back({begin, begin, end, end, true});
    }
    return result;
  }
  for (const size_t message : answers) {
    if (is_learned(message)) result.learned.push_back(finder.find(message));
  }
  return result;
}

}  // namespace troupe::lm
