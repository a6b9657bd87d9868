#include "generation/text_model.hpp"

#include <cstdio>

#include <fmt/ranges.h>
#include <unistd.h>

#include "console/progress.hpp"
#include "inputs/inputs.hpp"

namespace troupe::cli {
namespace {

lm::ModelFolder open_for_generating(const GenerationFlags& flags) {
  flags.check_devices();
  lm::ModelFolder model = open_model(flags.model);
  set_quantization(model.config, flags.quantization);
  return model;
}

/// One text keeps one stage busy, so on the CPU the default is one stage with all the cores.
ClusterOptions generating_cluster(const StageFlags& flags) {
  ClusterOptions cluster = flags.cluster;
  cluster.stages = flags.stages(1);
  return cluster;
}

PipeOptions generating_pipe(const GenerationFlags& flags, const lm::ModelFolder& model) {
  PipeOptions options = lm::for_generating(flags.pipe_options(model.weights), model.config);
  options.recovery = flags.recovery;
  return options;
}

}  // namespace

void GenerationFlags::add_to(Command& command, std::string_view usual_tokens) {
  add_model_option(command, model);
  chat_format.add_to(command);
  sampling.add_to(command, usual_tokens);
  command.option(
      "--kv-memory", "SIZE",
      "For keys and values, over all stages (default: up to 4GiB; more for one long text)",
      [this](const std::string& text) { generator.cache_bytes = parse_size(text); });
  command.seconds("--wait-for-nodes", {0, 1e7},
                  "How long to wait when too few nodes are left (default: 1800)",
                  [this](std::chrono::milliseconds time) { recovery.wait_for_nodes = time; });
  StageFlags::add_to(command);
}

void GenerationFlags::add_sequences_to(Command& command) {
  command.option("--sequences", generator.sequences, {1, 1024}, "How many texts to draw at once");
}

TextModel::TextModel(const GenerationFlags& flags)
    : folder(open_for_generating(flags)),
      format(read_text_format(folder, flags.chat_format)),
      settings(folder.generation_config()),
      stops(format.stops()),
      has_fixed_date(flags.chat_format.chat_date.has_value()) {
  if (settings.unsupported.empty()) return;
  say(fmt::format("the text is drawn without these settings of generation_config.json: {}",
                  fmt::join(settings.unsupported, ", ")));
}

void TextModel::note_template(const GenerationFlags& flags) const {
  if (format.chat.is_own || !flags.chat_format.chat_template.empty()) return;
  say(fmt::format("the model has no chat template, so this uses {}", format.chat.name));
}

lm::Ids TextModel::text_prompt(std::string_view text) const {
  lm::Ids ids = format.tokenizer.encode_start(text);
  // In training, EOS is what comes before the start of a text.
  if (ids.empty()) ids.push_back(format.required_eos());
  return ids;
}

lm::Ids TextModel::chat_prompt(const std::vector<lm::Message>& messages,
                               std::string_view variables) const {
  // A server outlives the day on which it started.
  const lm::TextFormat today = has_fixed_date ? format : ChatFlags().applied_to(format);
  lm::Ids ids = format.tokenizer.encode(today.chat_prompt(messages, variables));
  if (ids.empty()) throw InputError("the chat template {} writes nothing", format.chat.name);
  return ids;
}

lm::Request TextModel::request(lm::Ids prompt, const SamplingFlags& sampling,
                               int64_t usual_tokens) const {
  lm::Request request = sampling.request(std::move(prompt), settings, usual_tokens);
  request.stops = stops;
  return request;
}

RunningModel::RunningModel(const GenerationFlags& flags, const TextModel& model)
    : cluster(generating_cluster(flags)),
      pipe(cluster, lm::model_spec(model.folder.config), generating_pipe(flags, model.folder)),
      generator(pipe, model.folder.config, flags.generator) {
  warn_if_untrained(model.folder);
}

void print_now(const std::string& text) {
  fmt::print("{}", ::isatty(STDOUT_FILENO) == 1 ? without_controls(text) : text);
  if (std::fflush(stdout) != 0) throw Error("cannot write the result: {}", system_message(errno));
}

}  // namespace troupe::cli
