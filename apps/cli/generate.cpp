#include <algorithm>
#include <cstdio>

#include <nlohmann/json.hpp>
#include <unistd.h>

#include "commands.hpp"
#include "inputs.hpp"
#include "progress.hpp"
#include "troupe/lm/sample.hpp"

namespace troupe::cli {
namespace {

struct GenerateFlags : StageFlags {
  std::string model, prompt;
  std::optional<std::string> system;
  bool chat = false;
  ChatFlags chat_format;
  bool json = false;
  int64_t seed = 0;
  lm::SampleOptions sampling{.tokens = 100, .cache = true};

  bool is_chat() const { return chat || system || !chat_format.chat_template.empty(); }
};

lm::Ids encode_prompt(const GenerateFlags& flags, const lm::TextFormat& format) {
  if (flags.is_chat()) {
    std::vector<lm::Message> messages{{"user", flags.prompt}};
    if (flags.system) messages.insert(messages.begin(), {"system", *flags.system});
    lm::Ids ids = format.tokenizer.encode(format.chat_prompt(messages));
    if (ids.empty()) throw InputError("the chat template {} writes nothing", format.chat.name);
    return ids;
  }
  lm::Ids ids = format.tokenizer.encode_start(flags.prompt);
  // In training, the end of one text is what comes before the start of another.
  if (ids.empty()) ids.push_back(format.required_eos());
  return ids;
}

void check_prompt(const lm::Ids& prompt, const lm::ModelConfig& config) {
  if (std::ssize(prompt) > config.positions) {
    throw InputError("--prompt has {} tokens, and the model takes at most {}", prompt.size(),
                     config.positions);
  }
  if (const int64_t id = std::ranges::max(prompt); id >= config.vocabulary) {
    throw InputError("--prompt has the id {}, which is outside the model's vocabulary of {}", id,
                     config.vocabulary);
  }
}

/// Stages take turns here, so on the CPU there is by default one, which has all the cores.
ClusterOptions for_generating(const StageFlags& flags) {
  ClusterOptions cluster = flags.cluster;
  if (cluster.stages == 0 && cluster.nodes.empty() && cluster.threads == 0 &&
      !flags.devices.is_cuda()) {
    cluster.threads = default_stage_count(1);
  }
  cluster.stages = flags.stages(1);
  return cluster;
}

void generate(const GenerateFlags& flags) {
  require_flag(!flags.model.empty(), "generate", "--model");
  flags.check_devices();
  const lm::ModelFolder model = open_model(flags.model);
  const lm::TextFormat format = flags.chat_format.applied_to(read_text_format(model));
  const lm::Ids prompt = encode_prompt(flags, format);
  check_prompt(prompt, model.config);
  warn_if_untrained(model);
  if (flags.is_chat() && !format.chat.is_own && flags.chat_format.chat_template.empty()) {
    say(fmt::format("the model has no chat template, so this uses {}", format.chat.name));
  }

  std::string text;
  const auto emit = [&, on_terminal = ::isatty(STDOUT_FILENO) == 1](const std::string& piece) {
    text += piece;
    if (flags.json) return;
    fmt::print("{}", on_terminal ? without_controls(piece) : piece);
    if (std::fflush(stdout) != 0) throw Error("cannot write the result: {}", system_message(errno));
  };
  lm::Detokenizer detokenizer(format.tokenizer);
  lm::SampleOptions sampling = flags.sampling;
  sampling.context = model.config.positions;
  sampling.seed = flags.seed;
  sampling.stops = format.stops();
  sampling.on_token = [&](int64_t id) {
    if (std::ranges::count(sampling.stops, id) == 0) emit(detokenizer.add(id));
  };

  Cluster cluster(for_generating(flags));
  PipeOptions options = flags.pipe_options(model.weights);
  // Only memory is worth balancing among stages that never work at once.
  options.costs = parameter_costs(lm::make_model(model.config));
  Pipe pipe(cluster, lm::model_spec(model.config), options);
  const lm::Ids ids = lm::sample(pipe, prompt, sampling);
  emit(detokenizer.finish());
  fmt::print("{}\n", flags.json ? nlohmann::json{{"text", text}, {"ids", ids}}.dump() : "");
}

}  // namespace

void add_generate(Program& program) {
  const auto flags = std::make_shared<GenerateFlags>();
  lm::SampleOptions& sampling = flags->sampling;
  Command command = program.command("generate", "Have a model continue a text, or answer it");
  add_model_option(command, flags->model);
  command.option("--prompt", "TEXT", "What to go on from",
                 [flags](const std::string& text) { flags->prompt = text; });
  command.flag("--chat", flags->chat, "Give the prompt as a user's message, and print the answer");
  command.option("--system", "TEXT", "The system message; it implies --chat",
                 [flags](const std::string& text) { flags->system = text; });
  flags->chat_format.add_to(command);
  command.option("--max-tokens", sampling.tokens, {0, 1e9}, "End here, if not at EOS");
  command.option("--temperature", sampling.temperature, {}, "0 takes the likeliest token");
  command.option("--top-k", sampling.top_k, {}, "Draw among this many tokens; 0 for all");
  command.option("--top-p", sampling.top_p, {0, 1}, "Draw among the tokens with this probability");
  command.option("--seed", flags->seed, {}, "For the draws");
  command.flag("--json", flags->json, "Print the text and its ids as a JSON line");
  flags->add_to(command);
  command.example("--model my-model --prompt 'It was' --max-tokens 100");
  command.action([flags] { generate(*flags); });
}

}  // namespace troupe::cli
