#include <algorithm>
#include <cmath>
#include <numeric>

#include <nlohmann/json.hpp>

#include "commands/commands.hpp"
#include "console/progress.hpp"
#include "inputs/data_summary.hpp"
#include "inputs/inputs.hpp"
#include "troupe/lm/packed_batch.hpp"

namespace troupe::cli {
namespace {

struct EvalFlags : StageFlags {
  std::string model;
  DataFlags data;
  std::optional<int64_t> seq, batch;
  bool json = false;
};

Score score(Pipe& pipe, const lm::PackedSamples& samples, int64_t batch) {
  using Clock = std::chrono::steady_clock;
  Progress progress((samples.size() + batch - 1) / batch, {}, "batch");
  const Clock::time_point start = Clock::now();
  Score total;
  for (int64_t first = 0; first < samples.size(); first += batch) {
    const Clock::time_point before = Clock::now();
    std::vector<int64_t> indices(std::min(batch, samples.size() - first));
    std::iota(indices.begin(), indices.end(), first);
    const Example examples = samples.collect(indices);
    const Score part = pipe.evaluate(examples.input, examples.target);
    total.loss += part.loss * part.count;
    total.count += part.count;
    progress.step(first / batch + 1, part.loss, samples.work(indices).tokens, Clock::now() - before,
                  Clock::now() - start);
  }
  total.loss /= total.count;
  return total;
}

void eval(const EvalFlags& flags) {
  constexpr int64_t tokens_per_microbatch = 256;
  require_flag(!flags.model.empty(), "eval", "--model");
  require_flag(!flags.data.paths.empty(), "eval", "--data");
  flags.check_devices();
  lm::ModelFolder model = open_model(flags.model);
  set_quantization(model.config, flags.quantization);
  DataReader reader(flags.data, model);
  const lm::Corpus corpus = reader.read(flags.data.paths, lm::DataOptions::Split::test);
  if (corpus.has_pairs) {
    throw InputError(
        "{} ranks answers, and eval has no reference model to rank them against; give it to train "
        "as --val-data",
        corpus.name);
  }
  const lm::SampleLengths lengths = choose_lengths(flags.seq, 256, model.config);
  const lm::Samples samples(corpus, lengths);
  expect_records_to_learn(samples, corpus, lengths);
  if (samples.size() == 0) {
    throw InputError("{} has {} tokens, which make no whole sample of --seq {}", corpus.name,
                     corpus.tokens(), lengths.text);
  }
  for (const auto& lines : {describe_corpus(corpus, reader.format_if_read()),
                            describe_samples(samples, corpus, lengths)}) {
    for (const std::string& line : lines) say(printable(line));
  }
  warn_if_untrained(model);

  PipeOptions options = flags.pipe_options(model.weights);
  options.frozen = {"*"};
  options.loss = lm::packed_loss;
  options.costs = lm::training_costs(model.config, samples.total_work());
  ClusterOptions stages = flags.cluster;
  stages.stages = flags.stages(std::min({default_stage_count(stages.threads), options.microbatches,
                                         static_cast<int>(model.config.layers)}));
  Cluster cluster(stages);
  Pipe pipe(cluster, lm::model_spec(model.config), options);
  const int64_t usual_length = samples.total_work().tokens / samples.size();
  const int64_t batch = flags.batch.value_or(
      options.microbatches * std::max<int64_t>(tokens_per_microbatch / usual_length, 1));
  const Score result =
      score(pipe, lm::PackedSamples(samples, model.config, options.microbatches), batch);
  const auto tokens = static_cast<int64_t>(result.count);
  const double perplexity = std::exp(result.loss);
  if (flags.json) {
    const nlohmann::json line{
        {"loss", result.loss}, {"perplexity", perplexity}, {"tokens", tokens}};
    fmt::print("{}\n", line.dump());
  } else {
    fmt::print("loss {:.6f}  perplexity {:.4f}  tokens {}\n", result.loss, perplexity, tokens);
  }
}

}  // namespace

void add_eval(Program& program) {
  const auto flags = std::make_shared<EvalFlags>();
  Command command = program.command("eval", "Measure a model's loss on some data");
  add_model_option(command, flags->model);
  flags->data.add_to(command);
  command.option("--seq", flags->seq, {1, 1e9},
                 "Tokens per sample (default: whole records, and 256 for text)");
  command.option("--batch", flags->batch, {1, 1e9},
                 "Samples at a time (default: about 2,048 tokens)");
  command.flag("--json", flags->json, "Print the result as a JSON line");
  flags->add_to(command);
  command.example("--model my-model --data held-out.txt --seq 256");
  command.action([flags] { eval(*flags); });
}

}  // namespace troupe::cli
