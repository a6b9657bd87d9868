#include "recipe.hpp"

#include <algorithm>
#include <cmath>

#include "embedded_text.hpp"

namespace troupe::cli {
namespace {

lm::ModelFolder read_model(const TrainFlags& flags) {
  lm::ModelFolder model =
      flags.model.empty() ? lm::ModelFolder() : lm::ModelFolder::read(flags.model);
  if (lm::Gpt2Config& config = model.config; flags.dropout) {
    config.embedding_dropout = config.attention_dropout = config.residual_dropout = *flags.dropout;
  }
  return model;
}

int64_t choose_length(const TrainFlags& flags, int64_t positions) {
  const int64_t seq = flags.seq.value_or(std::min<int64_t>(64, positions));
  if (seq > positions) {
    throw InputError("--seq {} is longer than the model allows; use at most {}", seq, positions);
  }
  return seq;
}

lm::Tokens read_tokens(const TrainFlags& flags, const lm::ModelFolder& model) {
  const bool bytes = !lm::Tokens::holds_ids(flags.data);
  if (bytes && model.has_tokenizer()) {
    throw InputError(
        "{} has a tokenizer, which Troupe cannot run; give --data as token ids in a "
        ".bin file",
        flags.model.string());
  }
  if (!bytes && flags.sample.value_or(0) > 0) {
    throw InputError("--sample prints bytes, so it needs text as --data, and not token ids");
  }
  const int64_t vocabulary = model.config.vocabulary;
  return flags.data.empty() ? lm::Tokens::of_text("the embedded text", embedded_text(), vocabulary)
                            : lm::Tokens::open(flags.data, vocabulary);
}

int64_t training_size(const TrainFlags& flags, const lm::Tokens& tokens) {
  return static_cast<int64_t>(static_cast<double>(tokens.size()) * (1 - flags.val_fraction));
}

lm::Tokens training_part(const TrainFlags& flags, const lm::Tokens& tokens, int64_t seq) {
  const int64_t size = training_size(flags, tokens);
  if (const int64_t needed = flags.batch * seq + 1; size < needed) {
    throw InputError(
        "{} is shorter than one batch: it has {} tokens to train on, and --batch {} "
        "--seq {} needs {}",
        tokens.name(), size, flags.batch, seq, needed);
  }
  return tokens.slice(0, size);
}

lm::Tokens validation_part(const TrainFlags& flags, const lm::Tokens& tokens, int64_t seq) {
  const int64_t first = training_size(flags, tokens);
  const int64_t size = tokens.size() - first;
  if (flags.val_fraction > 0 && size <= seq) {
    throw InputError("--val-fraction {} holds out {} tokens, and one sample needs {}",
                     flags.val_fraction, size, seq + 1);
  }
  if (flags.val_fraction == 0 && flags.eval_every) {
    throw InputError("--eval-every needs data to evaluate on; add --val-fraction 0.1");
  }
  return tokens.slice(first, size);
}

int64_t choose_steps(const TrainFlags& flags, const Loader& loader) {
  if (!flags.epochs) return flags.steps.value_or(flags.max_time ? INT64_MAX : 1000);
  return std::min(flags.steps.value_or(INT64_MAX), loader.steps_for(*flags.epochs));
}

/// It depends only on the batch's shape, since it changes how gradients round. Matrix products lose
/// speed below about 192 rows.
int choose_microbatches(const TrainFlags& flags, int64_t seq) {
  const int64_t wanted =
      flags.microbatches.value_or(std::clamp<int64_t>(flags.batch * seq / 192, 1, 8));
  return static_cast<int>(std::min(wanted, flags.batch));
}

Recompute recompute_mode(const std::string& name) {
  if (name == "never") return Recompute::never;
  return name == "always" ? Recompute::always : Recompute::except_last;
}

/// Unless the flags imply a count: no more stages than microbatches, which would only wait, or than
/// blocks to give them.
int choose_stages(const TrainFlags& flags, const lm::Gpt2Config& config, int microbatches) {
  if (!flags.cluster.nodes.empty()) return static_cast<int>(flags.cluster.nodes.size());
  if (const auto partitions = static_cast<int>(flags.layers_per_partition.size()); partitions > 0) {
    if (flags.schedule == "auto") return partitions;
    const auto per_stage = static_cast<int>(schedules::find(flags.schedule)(1, 1).placement.size());
    return std::max(partitions / per_stage, 1);
  }
  return std::min(
      {default_stage_count(flags.cluster.threads), microbatches, static_cast<int>(config.layers)});
}

}  // namespace

Recipe::Recipe(const TrainFlags& flags)
    : model(read_model(flags)),
      seq(choose_length(flags, model.config.positions)),
      tokens(read_tokens(flags, model)),
      training(training_part(flags, tokens, seq), seq),
      validation(validation_part(flags, tokens, seq), seq),
      loader(training, {flags.batch, !flags.no_shuffle, static_cast<uint64_t>(flags.seed)}),
      steps(choose_steps(flags, loader)),
      cluster(flags.cluster) {
  const double peak = flags.lr.value_or(model.weights.empty() ? 1e-3 : 5e-5);
  lr = warmup_cosine(peak, flags.min_lr.value_or(peak / 10),
                     flags.warmup.value_or(std::min<int64_t>(steps / 10, 100)), steps);
  pipe = {
      .microbatches = choose_microbatches(flags, seq),
      .optimizer = optim::AdamW{.lr = peak,
                                .beta1 = flags.beta1,
                                .beta2 = flags.beta2,
                                .weight_decay = flags.weight_decay,
                                .decay_from_rank = 2},
      .clip = flags.clip,
      .seed = static_cast<uint64_t>(flags.seed),
      .weights = model.weights,
      .schedule = flags.schedule == "auto" ? nullptr : schedules::find(flags.schedule),
      .balance = flags.layers_per_partition,
      .recompute = recompute_mode(flags.recompute),
  };
  if (cluster.stages == 0) cluster.stages = choose_stages(flags, model.config, pipe.microbatches);

  const Model layers = lm::make_gpt2(model.config);
  if (flags.balance == "time") {
    pipe.costs = measured_costs(layers, microbatch(), std::max(cluster.threads, 1));
  } else {
    pipe.costs = flags.balance == "parameters" ? parameter_costs(layers) : estimated_costs(layers);
  }
  // Nodes may change the cuts, but not whether there are any that work.
  plan = make_plan(pipe.costs, std::vector<Capacity>(cluster.stages),
                   {pipe.microbatches, pipe.schedule, pipe.balance, pipe.recompute});
}

}  // namespace troupe::cli
