#include <algorithm>
#include <cstdio>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <sys/ioctl.h>
#include <unistd.h>

#include "commands/commands.hpp"
#include "console/progress.hpp"
#include "flags/sampling_flags.hpp"
#include "inputs/inputs.hpp"

namespace troupe::cli {
namespace {

struct GenerateFlags : StageFlags {
  std::string model;
  std::optional<std::string> prompt, system;
  bool chat = false;
  ChatFlags chat_format;
  bool json = false;
  SamplingFlags sampling;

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

lm::Ids encode_prompt(const GenerateFlags& flags, const lm::TextFormat& format,
                      const std::string& prompt) {
  if (flags.is_chat()) {
    std::vector<lm::Message> messages{{"user", prompt}};
    if (flags.system) messages.insert(messages.begin(), {"system", *flags.system});
    lm::Ids ids = format.tokenizer.encode(format.chat_prompt(messages));
    if (ids.empty()) throw InputError("the chat template {} writes nothing", format.chat.name);
    return ids;
  }
  lm::Ids ids = format.tokenizer.encode_start(prompt);
  // In training, EOS is what comes before the start of a text.
  if (ids.empty()) ids.push_back(format.required_eos());
  return ids;
}

void check_prompt(const lm::Ids& prompt, const lm::ModelConfig& config) {
  if (std::ssize(prompt) > config.positions) {
    throw InputError("the prompt has {} tokens, and the model takes at most {}", prompt.size(),
                     config.positions);
  }
  if (const int64_t id = std::ranges::max(prompt); id >= config.vocabulary) {
    throw InputError("the prompt has the id {}, which is outside the model's vocabulary of {}", id,
                     config.vocabulary);
  }
}

/// Stages take turns when generating, so on the CPU the default is one stage with all the cores.
ClusterOptions for_generating(const StageFlags& flags) {
  ClusterOptions cluster = flags.cluster;
  cluster.stages = flags.stages(1);
  return cluster;
}

void generate(const GenerateFlags& flags) {
  require_flag(!flags.model.empty(), "generate", "--model");
  // First, since a file opened later could take descriptor 0 if standard input is closed.
  const std::string given = read_prompt(flags);
  flags.check_devices();
  lm::ModelFolder model = open_model(flags.model);
  set_quantization(model.config, flags.quantization);
  const lm::TextFormat format = read_text_format(model, flags.chat_format);
  const lm::GenerationConfig settings = model.generation_config();
  const lm::Ids prompt = encode_prompt(flags, format, given);
  check_prompt(prompt, model.config);
  warn_if_untrained(model);
  if (flags.is_chat() && !format.chat.is_own && flags.chat_format.chat_template.empty()) {
    say(fmt::format("the model has no chat template, so this uses {}", format.chat.name));
  }
  if (!settings.unsupported.empty()) {
    say(fmt::format("the text is drawn without these settings of generation_config.json: {}",
                    fmt::join(settings.unsupported, ", ")));
  }

  std::string text;
  const auto emit = [&, on_terminal = ::isatty(STDOUT_FILENO) == 1](const std::string& piece) {
    text += piece;
    if (flags.json) return;
    fmt::print("{}", on_terminal ? without_controls(piece) : piece);
    if (std::fflush(stdout) != 0) throw Error("cannot write the result: {}", system_message(errno));
  };
  lm::Detokenizer detokenizer(format.tokenizer, flags.is_chat() || given.empty());
  lm::SampleOptions sampling = flags.sampling.options(settings, std::ssize(prompt));
  sampling.context = model.config.positions;
  sampling.short_context = model.config.short_context();
  sampling.stops = format.stops();
  sampling.on_token = [&](int64_t id) {
    if (std::ranges::count(sampling.stops, id) == 0) emit(detokenizer.add(id));
  };

  Cluster cluster(for_generating(flags));
  PipeOptions options = flags.pipe_options(model.weights);
  options.frozen = {"*"};
  // Only memory is worth balancing among stages that never work at once.
  options.costs = parameter_costs(lm::make_model(model.config));
  Pipe pipe(cluster, lm::model_spec(model.config), options);
  const lm::Ids ids = lm::sample(pipe, prompt, sampling);
  emit(detokenizer.finish());
  const bool has_stopped = !ids.empty() && std::ranges::count(sampling.stops, ids.back()) > 0;
  const nlohmann::json result{
      {"text", text}, {"ids", ids}, {"finish_reason", has_stopped ? "stop" : "length"}};
  fmt::print("{}\n", flags.json ? result.dump() : "");
  if (std::fflush(stdout) != 0) throw Error("cannot write the result: {}", system_message(errno));
  if (std::ssize(prompt) + std::ssize(ids) > sampling.context + 1) {
    say(fmt::format("the text has outgrown the model, which saw only its last {} tokens",
                    sampling.context));
  }
  if (!has_stopped) {
    say(fmt::format("stopped after {}, before the model had finished; --max-tokens allows more",
                    count_of(sampling.tokens, "token", "tokens")));
  }
}

}  // namespace

void add_generate(Program& program) {
  const auto flags = std::make_shared<GenerateFlags>();
  Command command = program.command("generate", "Have a model continue a text, or answer it");
  add_model_option(command, flags->model);
  command.option("--prompt", "TEXT",
                 "What to go on from (default: standard input, if that is piped)",
                 [flags](const std::string& text) { flags->prompt = text; });
  command.flag("--chat", flags->chat, "Give the prompt as a user's message, and print the answer");
  command.option("--system", "TEXT", "The system message; it implies --chat",
                 [flags](const std::string& text) { flags->system = text; });
  flags->chat_format.add_to(command);
  flags->sampling.add_to(command);
  command.flag("--json", flags->json, "Print the text, its ids and why it ended as a JSON line");
  flags->add_to(command);
  command.example("--model my-model --prompt 'It was' --max-tokens 100");
  command.action([flags] { generate(*flags); });
}

}  // namespace troupe::cli
