#include "recipe.hpp"

#include <algorithm>
#include <cmath>

#include "inputs.hpp"

namespace troupe::cli {
namespace {

void choose_lora(const TrainFlags& flags, lm::ModelFolder& model) {
  lm::Lora& lora = model.config.lora;
  const bool has_details = flags.lora_alpha || !flags.lora_targets.empty();
  if (lora.rank > 0 && (has_details || flags.lora_rank.value_or(lora.rank) != lora.rank)) {
    throw InputError(
        "{} is an adapter of rank {}, which keeps its settings; leave out the --lora flags, or "
        "merge it first",
        flags.model, lora.rank);
  }
  if (has_details && !flags.lora_rank) {
    throw InputError("--lora-alpha and --lora-targets need --lora-rank");
  }
  if (lora.rank > 0 || !flags.lora_rank) return;
  if (model.weights.empty()) throw InputError("--lora-rank needs a --model with trained weights");
  lora = {.rank = *flags.lora_rank,
          .alpha = flags.lora_alpha.value_or(2 * *flags.lora_rank),
          .targets = flags.lora_targets};
  model.config.check();
}

lm::ModelFolder read_model(const TrainFlags& flags) {
  flags.check_devices();
  lm::ModelFolder model = open_model(flags.model);
  choose_lora(flags, model);
  if (lm::ModelConfig& config = model.config; flags.dropout) {
    config.embedding_dropout = config.attention_dropout = config.residual_dropout = *flags.dropout;
    if (config.lora.rank > 0) config.lora.dropout = *flags.dropout;
  }
  return model;
}

lm::Corpus training_part(const TrainFlags& flags, const lm::Corpus& corpus, int64_t seq) {
  report_overlong(corpus, seq);
  lm::Corpus part = corpus.split(flags.val_fraction).first;
  const int64_t samples = lm::Samples(part, seq).size();
  if (samples >= flags.batch) return part;
  if (!corpus.exchanges.empty()) {
    throw InputError(
        "{} is shorter than one batch: it has {} samples to train on, and --batch is {}",
        corpus.name, samples, flags.batch);
  }
  throw InputError(
      "{} is shorter than one batch: it has {} tokens to train on, and --batch {} --seq {} needs "
      "{}",
      corpus.name, part.tokens(), flags.batch, seq, flags.batch * seq + 1);
}

lm::Corpus validation_part(const TrainFlags& flags, const lm::Corpus& corpus, int64_t seq) {
  lm::Corpus part = corpus.split(flags.val_fraction).second;
  if (flags.val_fraction > 0 && lm::Samples(part, seq).size() == 0) {
    throw InputError("--val-fraction {} holds out {} tokens, which make no sample of --seq {}",
                     flags.val_fraction, part.tokens(), seq);
  }
  if (flags.val_fraction == 0 && flags.eval_every) {
    throw InputError("--eval-every needs data to evaluate on; add --val-fraction 0.1");
  }
  return part;
}

double default_rate(const lm::ModelFolder& model) {
  if (model.config.lora.rank > 0) return 2e-4;
  return model.weights.empty() ? 1e-3 : 5e-5;
}

int64_t choose_steps(const TrainFlags& flags, const Loader& loader) {
  if (!flags.epochs) return flags.steps.value_or(flags.max_time ? INT64_MAX : 1000);
  return std::min(flags.steps.value_or(INT64_MAX), loader.steps_for(*flags.epochs));
}

/// It depends only on the batch's shape, since it changes how gradients round. Matrix products lose
/// speed below about 192 rows. Each replica needs one, though.
int choose_microbatches(const TrainFlags& flags, int64_t seq) {
  const int replicas = flags.cluster.replicas;
  const auto usual = static_cast<int>(std::clamp<int64_t>(flags.batch * seq / 192, 1, 8));
  const auto count = static_cast<int>(
      std::min<int64_t>(flags.microbatches.value_or(std::max(usual, replicas)), flags.batch));
  if (count < replicas) {
    throw InputError("--replicas {} cannot share {} microbatches; raise --batch or --microbatches",
                     replicas, count);
  }
  return count;
}

Recompute recompute_mode(const std::string& name) {
  if (name == "never") return Recompute::never;
  return name == "always" ? Recompute::always : Recompute::except_last;
}

/// Unless the flags imply a count: no more stages than microbatches, which would only wait, or than
/// blocks to give them.
int choose_stages(const TrainFlags& flags, const lm::ModelConfig& config, int microbatches) {
  const auto partitions = static_cast<int>(flags.layers_per_partition.size());
  if (partitions > 0 && flags.cluster.nodes.empty()) {
    if (flags.schedule == "auto") return partitions;
    const auto per_stage = static_cast<int>(schedules::find(flags.schedule)(1, 1).placement.size());
    return std::max(partitions / per_stage, 1);
  }
  return flags.stages(std::min({default_stage_count(flags.cluster.threads), microbatches,
                                static_cast<int>(config.layers) * flags.cluster.replicas}));
}

}  // namespace

Recipe::Recipe(const TrainFlags& flags)
    : model(read_model(flags)),
      corpus(read_corpus(flags.data, model)),
      seq(choose_length(flags.seq, 64, model.config, corpus)),
      training(training_part(flags, corpus, seq), seq),
      validation(validation_part(flags, corpus, seq), seq),
      loader(training, {flags.batch, !flags.no_shuffle, static_cast<uint64_t>(flags.seed)}),
      sample_tokens(flags.sample.value_or(flags.data.empty() && flags.model.empty() ? 400 : 0)),
      steps(choose_steps(flags, loader)),
      cluster(flags.cluster),
      pipe(flags.pipe_options(model.weights)) {
  if (sample_tokens > 0) sample_tokenizer = model.text_format().tokenizer;
  const double peak = flags.lr.value_or(default_rate(model));
  lr = warmup_cosine(peak, flags.min_lr.value_or(peak / 10),
                     flags.warmup.value_or(std::min<int64_t>(steps / 10, 100)), steps);
  pipe.microbatches = choose_microbatches(flags, seq);
  pipe.optimizer = optim::AdamW{.lr = peak,
                                .beta1 = flags.beta1.value_or(0.9),
                                .beta2 = flags.beta2.value_or(0.95),
                                .weight_decay = flags.weight_decay.value_or(0.1),
                                .decay_from_rank = 2};
  pipe.clip = flags.clip.value_or(1);
  pipe.seed = flags.seed;
  if (flags.schedule != "auto") pipe.schedule = schedules::find(flags.schedule);
  pipe.balance = flags.layers_per_partition;
  pipe.recompute = recompute_mode(flags.recompute);
  pipe.graphs = flags.graphs;
  if (cluster.stages == 0) cluster.stages = choose_stages(flags, model.config, pipe.microbatches);

  const Model layers = lm::make_model(model.config);
  if (flags.balance == "time") {
    pipe.costs = measured_costs(layers, microbatch(), std::max(cluster.threads, 1));
  } else {
    const int64_t sequences = std::max<int64_t>(flags.batch / pipe.microbatches, 1);
    pipe.costs = flags.balance == "parameters" ? parameter_costs(layers, sequences * seq)
                                               : lm::training_costs(model.config, sequences, seq);
  }
  // Nodes may change the cuts, but not whether there are any that work.
  plan = make_plan(pipe.costs, std::vector<Capacity>(cluster.stages), plan_options());
}

PlanOptions Recipe::plan_options() const {
  const int share = (pipe.microbatches + cluster.replicas - 1) / cluster.replicas;
  return {share, pipe.schedule, pipe.balance, pipe.recompute};
}

}  // namespace troupe::cli
