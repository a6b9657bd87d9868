#include <csignal>
#include <iostream>

#include <unistd.h>

#include "commands/commands.hpp"
#include "console/progress.hpp"
#include "generation/reply.hpp"
#include "generation/text_model.hpp"
#include "inputs/inputs.hpp"
#include "troupe/actors/interrupt.hpp"

namespace troupe::cli {
namespace {

struct ChatCommandFlags : GenerationFlags {
  std::optional<std::string> system;
};

/// One line, or several if they end in backslashes. Empty at the end of the input.
std::optional<std::string> read_message(bool on_terminal) {
  std::string message;
  for (std::string line;; message += line + "\n") {
    if (on_terminal) std::cerr << (message.empty() ? "> " : "  ");
    if (!std::getline(std::cin, line))
      return message.empty() ? std::nullopt : std::optional(message);
    if (line.ends_with('\r')) line.pop_back();
    if (!line.ends_with('\\')) return message + line;
    line.pop_back();
  }
}

class Chat {
 public:
  Chat(const ChatCommandFlags& flags, const TextModel& model)
      : flags_(&flags), model_(&model), running_(flags, model) {}

  void clear() { turns_.clear(); }

  /// After an `InputError` the conversation is as it was.
  void answer(const std::string& question) {
    std::vector<lm::Message> turns = turns_;
    turns.push_back({"user", question});
    lm::Request request = model_->request(fit_context(turns), flags_->sampling, INT64_MAX);
    request.sampling.seed += answers_++;
    turns.push_back({"assistant", print_answer(request)});
    turns_ = std::move(turns);
  }

 private:
  /// Drops the oldest turns until a quarter of the context is left for the answer.
  lm::Ids fit_context(std::vector<lm::Message>& turns) const {
    const int64_t context = running_.generator.context();
    const int64_t room = std::min(context / 4, flags_->sampling.max_tokens.value_or(context));
    for (int64_t dropped = 0;; ++dropped, turns.erase(turns.begin(), turns.begin() + 2)) {
      std::vector<lm::Message> messages = turns;
      if (flags_->system) messages.insert(messages.begin(), {"system", *flags_->system});
      lm::Ids prompt = model_->chat_prompt(messages);
      if (std::ssize(prompt) + room > context && turns.size() > 1) continue;
      if (dropped > 0 && std::ssize(prompt) <= context) {
        say(fmt::format("the context of {} tokens is full, so the model forgets the oldest {}",
                        context, count_of(dropped, "turn", "turns")));
      }
      return prompt;
    }
  }

  /// Ctrl-C ends the answer, and not the chat.
  std::string print_answer(const lm::Request& request) {
    using detail::DeferInterrupts;
    const uint64_t sequence = running_.generator.add(request);
    Reply reply(model_->format.tokenizer, true);
    const DeferInterrupts deferred;
    while (!reply.is_finished() && DeferInterrupts::pending() == 0) {
      for (const lm::Update& update : running_.generator.step()) print_now(reply.add(update));
    }
    running_.generator.cancel(sequence);
    print_now("\n");
    if (const int signal = DeferInterrupts::take(); signal != 0 && signal != SIGINT) {
      throw Interrupted(signal, fmt::format("stopped by signal {}", signal));
    }
    if (reply.is_finished() && !reply.has_stopped()) {
      say(std::ssize(reply.ids()) < request.max_tokens
              ? "the answer has filled the context"
              : "the answer was cut short; --max-tokens allows more");
    }
    return reply.text();
  }

  const ChatCommandFlags* flags_;
  const TextModel* model_;
  RunningModel running_;
  std::vector<lm::Message> turns_;
  uint64_t answers_ = 0;
};

void chat(const ChatCommandFlags& flags) {
  require_flag(!flags.model.empty(), "chat", "--model");
  const bool on_terminal = ::isatty(STDIN_FILENO) == 1;
  const TextModel model(flags);
  model.note_template(flags);
  Chat conversation(flags, model);
  if (on_terminal) {
    say("Ctrl-C stops an answer, and Ctrl-D or /exit leaves. /clear starts over. A \\ ends a line "
        "but not the message.");
  }
  while (const std::optional<std::string> line = read_message(on_terminal)) try {
      const std::string message = lm::decode_text("standard input", *line);
      if (message == "/exit") return;
      if (message == "/clear") {
        conversation.clear();
      } else if (message.find_first_not_of(" \t\n") != std::string::npos) {
        conversation.answer(message);
      }
    } catch (const InputError& error) {
      if (!on_terminal) throw;
      say(printable(error.what()));
    }
  if (on_terminal) say("");
}

}  // namespace

void add_chat(Program& program) {
  const auto flags = std::make_shared<ChatCommandFlags>();
  Command command = program.command("chat", "Talk with a model on the terminal");
  command.option("--system", "TEXT", "The system message",
                 [flags](const std::string& text) { flags->system = text; });
  flags->add_to(command, "a full context");
  command.example("--model my-model");
  command.action([flags] { chat(*flags); });
}

}  // namespace troupe::cli
