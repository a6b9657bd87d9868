#include <algorithm>
#include <cstdio>

#include <nlohmann/json.hpp>
#include <sys/ioctl.h>
#include <unistd.h>

#include "commands/commands.hpp"
#include "console/progress.hpp"
#include "generation/reply.hpp"
#include "generation/text_model.hpp"
#include "inputs/inputs.hpp"
#include "troupe/lm/prompts.hpp"

namespace troupe::cli {
namespace {

constexpr int64_t usual_generated_tokens = 100;

struct GenerateFlags : GenerationFlags {
  std::optional<std::string> prompt, system;
  std::filesystem::path prompts;
  lm::Columns columns;
  bool chat = false;
  bool json = false;

  bool is_chat() const { return chat || system || !chat_format.chat_template.empty(); }
};

/// Without the line ending that `echo` or an editor adds.
std::string read_piped_prompt() {
  constexpr size_t most_bytes = 16 << 20;
  std::string bytes(most_bytes + 1, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), stdin));
  if (std::ferror(stdin) != 0 && errno != EBADF) {
    throw InputError("cannot read standard input: {}", system_message(errno));
  }
  if (bytes.size() > most_bytes) throw InputError("standard input is over 16 MiB");
  std::string text = lm::decode_text("standard input", std::move(bytes));
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

std::string read_prompt(const GenerateFlags& flags) {
  const bool is_piped = ::isatty(STDIN_FILENO) == 0;
  if (!flags.prompt) return is_piped ? read_piped_prompt() : "";
  // Standard input may belong to a calling script, so it stays unread.
  if (int waiting = 0; is_piped && ::ioctl(STDIN_FILENO, FIONREAD, &waiting) == 0 && waiting > 0) {
    say("standard input is not read, since there is a --prompt");
  }
  return *flags.prompt;
}

/// Before any stage starts.
void check_prompt(const lm::Ids& prompt, const lm::ModelConfig& config) {
  if (prompt.empty()) throw InputError("the prompt has no tokens");
  if (std::ssize(prompt) > config.positions) {
    throw InputError("the prompt has {} tokens, and the model takes at most {}", prompt.size(),
                     config.positions);
  }
  if (const int64_t id = std::ranges::max(prompt); id >= config.vocabulary) {
    throw InputError("the prompt has the id {}, which is outside the model's vocabulary of {}", id,
                     config.vocabulary);
  }
}

lm::Request request_for(lm::Ids prompt, const GenerateFlags& flags, const TextModel& model) {
  check_prompt(prompt, model.folder.config);
  lm::Request request = model.request(std::move(prompt), flags.sampling, usual_generated_tokens);
  request.sliding_context = model.folder.config.positions;
  return request;
}

nlohmann::ordered_json result_of(const Reply& reply) {
  return {{"text", reply.text()}, {"ids", reply.ids()}, {"finish_reason", reply.finish_reason()}};
}

void generate_one(const GenerateFlags& flags) {
  // First, since a file opened later could take descriptor 0 if standard input is closed.
  const std::string given = read_prompt(flags);
  const TextModel model(flags);
  std::vector<lm::Message> messages{{"user", given}};
  if (flags.system) messages.insert(messages.begin(), {"system", *flags.system});
  const lm::Request request = request_for(
      flags.is_chat() ? model.chat_prompt(messages) : model.text_prompt(given), flags, model);
  if (flags.is_chat()) model.note_template(flags);

  RunningModel running(flags, model);
  running.generator.add(request);
  Reply reply(model.format.tokenizer, flags.is_chat() || given.empty());
  while (!reply.is_finished()) {
    for (const lm::Update& update : running.generator.step()) {
      const std::string piece = reply.add(update);
      if (!flags.json) print_now(piece);
    }
  }
  print_now((flags.json ? result_of(reply).dump() : "") + "\n");

  const int64_t drawn = std::ssize(reply.ids());
  if (std::ssize(request.prompt) + drawn > request.sliding_context + 1) {
    say(fmt::format("the text has outgrown the model, which saw only its last {} tokens",
                    request.sliding_context));
  }
  if (reply.has_stopped()) return;
  say(fmt::format("stopped after {}, before the model had finished; {} allows more",
                  count_of(drawn, "token", "tokens"),
                  drawn < request.max_tokens ? "--kv-memory" : "--max-tokens"));
}

/// One prompt of a file.
struct PromptJob {
  std::string record;
  lm::Request request;
  Reply reply;
};

std::vector<PromptJob> read_jobs(const GenerateFlags& flags, const TextModel& model) {
  std::vector<PromptJob> jobs;
  bool has_chats = false;
  const lm::PromptOptions options{flags.columns, flags.is_chat(), flags.system};
  lm::read_prompts(flags.prompts, model.format, options, [&](lm::Prompt prompt) {
    lm::Request request = request_for(std::move(prompt.ids), flags, model);
    request.sampling.seed += jobs.size();
    has_chats |= prompt.is_chat;
    jobs.push_back({std::move(prompt.record), std::move(request),
                    Reply(model.format.tokenizer, prompt.is_chat)});
  });
  if (jobs.empty()) throw InputError("{} has no prompts", flags.prompts.string());
  if (has_chats) model.note_template(flags);
  return jobs;
}

/// Prints each result as soon as all before it are printed.
void generate_many(const GenerateFlags& flags) {
  using Clock = std::chrono::steady_clock;
  if (flags.prompt) throw InputError("give --prompt or --prompts, not both");
  const TextModel model(flags);
  std::vector<PromptJob> jobs = read_jobs(flags, model);
  RunningModel running(flags, model);
  const Clock::time_point start = Clock::now();
  std::map<uint64_t, PromptJob*> unprinted;
  for (PromptJob& job : jobs) unprinted[running.generator.add(std::move(job.request))] = &job;

  int64_t tokens = 0;
  int64_t cut_short = 0;
  while (!unprinted.empty()) {
    for (const lm::Update& update : running.generator.step()) {
      unprinted.at(update.sequence)->reply.add(update);
    }
    while (!unprinted.empty() && unprinted.begin()->second->reply.is_finished()) {
      const PromptJob job = std::move(*unprinted.extract(unprinted.begin()).mapped());
      nlohmann::ordered_json line{{"input", nlohmann::ordered_json::parse(job.record)}};
      line.update(result_of(job.reply));
      print_now(line.dump() + "\n");
      tokens += std::ssize(job.reply.ids());
      cut_short += job.reply.has_stopped() ? 0 : 1;
    }
  }
  const Seconds took = Clock::now() - start;
  say(fmt::format("drew {} for {} in {}: {:.1f} tokens/s", count_of(tokens, "token", "tokens"),
                  count_of(std::ssize(jobs), "prompt", "prompts"), format_duration(took),
                  static_cast<double>(tokens) / took.count()));
  if (cut_short == 0) return;
  say(fmt::format("{} stopped before the model had finished; --max-tokens allows more",
                  count_of(cut_short, "text", "texts")));
}

}  // namespace

void add_generate(Program& program) {
  const auto flags = std::make_shared<GenerateFlags>();
  Command command = program.command("generate", "Have a model continue a text, or answer it");
  command.option("--prompt", "TEXT",
                 "What to go on from (default: standard input, if that is piped)",
                 [flags](const std::string& text) { flags->prompt = text; });
  command.option("--prompts", flags->prompts,
                 "Many prompts, as lines of text or as records; prints a JSON line for each");
  command.alternatives("--prompt", "--prompts");
  command.repeated_option("--columns", "NAMES",
                          "Which column of --prompts is which, as question=frage",
                          [flags](const std::string& text) { flags->columns.add(text); });
  flags->add_sequences_to(command);
  command.flag("--chat", flags->chat, "Give the prompt as a user's message, and print the answer");
  command.option("--system", "TEXT", "The system message; it implies --chat",
                 [flags](const std::string& text) { flags->system = text; });
  command.flag("--json", flags->json, "Print the text, its ids and why it ended as a JSON line");
  flags->add_to(command, fmt::to_string(usual_generated_tokens));
  command.example("--model my-model --prompt 'It was' --max-tokens 100");
  command.example("--model my-model --prompts questions.csv > answers.jsonl");
  command.action([flags] {
    require_flag(!flags->model.empty(), "generate", "--model");
    flags->prompts.empty() ? generate_one(*flags) : generate_many(*flags);
  });
}

}  // namespace troupe::cli
