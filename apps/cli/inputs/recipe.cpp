#include "inputs/recipe.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "console/progress.hpp"
#include "inputs/data_summary.hpp"
#include "inputs/inputs.hpp"
#include "inputs/memory_check.hpp"
#include "inputs/memory_estimate.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/tensor/cores.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/losses.hpp"

namespace troupe::cli {
namespace {

void choose_lora(const TrainFlags& flags, lm::ModelFolder& model) {
  const lm::Lora& lora = model.config.lora;
  const bool has_details =
      flags.lora_alpha || !flags.lora_targets.empty() || !flags.lora_saved.empty();
  if (lora.rank > 0 && (has_details || flags.lora_rank.value_or(lora.rank) != lora.rank)) {
    throw InputError(
        "{} is an adapter of rank {}, which keeps its settings; leave out the --lora flags, or "
        "merge it first",
        flags.model, lora.rank);
  }
  if (has_details && !flags.lora_rank) {
    throw InputError("--lora-alpha, --lora-targets and --lora-modules-to-save need --lora-rank");
  }
  if (lora.rank > 0 || !flags.lora_rank) return;
  if (model.weights.empty()) throw InputError("--lora-rank needs a --model with trained weights");
  model.add_adapter({.rank = *flags.lora_rank,
                     .alpha = flags.lora_alpha.value_or(2 * *flags.lora_rank),
                     .targets = flags.lora_targets,
                     .saved_modules = flags.lora_saved});
}

void set_dropout(lm::ModelConfig& config, double rate) {
  config.embedding_dropout = config.attention_dropout = config.residual_dropout = rate;
  if (config.lora.rank > 0) config.lora.dropout = rate;
}

lm::ModelFolder read_model(const TrainFlags& flags) {
  flags.check_devices();
  lm::ModelFolder model = open_model(flags.model);
  if (flags.began_at_random) model.weights.clear();
  choose_lora(flags, model);
  set_quantization(model.config, flags.quantization);
  if (flags.quantization != lm::Quantization::none && model.config.lora.rank == 0) {
    throw InputError("--quantize {} is for frozen weights; add --lora-rank 8, or leave it out",
                     to_string(flags.quantization));
  }
  if (flags.router_loss) model.config.set_router_loss(*flags.router_loss);
  if (flags.dropout) set_dropout(model.config, *flags.dropout);
  return model;
}

/// A few hundred records would make too few steps to learn from, in batches of the usual size.
int64_t choose_batch(const TrainFlags& flags, const lm::ModelFolder& model,
                     const TrainingData& data, const lm::Samples& samples) {
  constexpr int64_t usual = 12;
  constexpr int64_t fewest_steps_per_epoch = 24;
  const int64_t fitting = std::min(usual, samples.size() / fewest_steps_per_epoch);
  const int64_t batch = flags.batch.value_or(
      std::max<int64_t>(model.weights.empty() ? usual : fitting, flags.cluster.replicas));
  if (samples.size() >= batch) return batch;
  expect_records_to_learn(samples, data.training, data.lengths);
  if (data.all.records.size() > 0) {
    throw InputError(
        "{} is shorter than one batch: it has {} samples to train on{}, and --batch is {}",
        data.all.name, samples.size(),
        samples.records_left_out() > 0 ? fmt::format(" within --seq {}", data.lengths.record) : "",
        batch);
  }
  throw InputError(
      "{} is shorter than one batch: it has {} tokens to train on, and --batch {} --seq {} needs "
      "{}",
      data.all.name, data.training.tokens(), batch, data.lengths.text,
      batch * data.lengths.text + 1);
}

void check_validation(const TrainFlags& flags, const TrainingData& data,
                      const lm::Samples& samples) {
  if (samples.size() > 0) return;
  if (!flags.val_data.empty()) expect_records_to_learn(samples, data.validation, data.lengths);
  if (flags.val_fraction > 0 || !flags.val_data.empty()) {
    throw InputError("{} holds out {} tokens, which make no sample of --seq {}",
                     flags.val_data.empty() ? fmt::format("--val-fraction {}", flags.val_fraction)
                                            : "--val-data",
                     data.validation.tokens(), data.lengths.text);
  }
  if (flags.eval_every) {
    throw InputError("--eval-every needs data to evaluate on; {}",
                     flags.resume ? "a resumed run keeps that flag, so give its --val-data again"
                                  : "add --val-fraction 0.1, or --val-data");
  }
}

void check_preferences(const TrainFlags& flags, const lm::ModelFolder& model,
                       const TrainingData& data) {
  const bool has_pairs = data.all.has_pairs;
  if (data.validation.tokens() > 0 && data.validation.has_pairs != has_pairs) {
    throw InputError(
        "either both --data and --val-data have chosen and rejected answers, or neither");
  }
  if (!has_pairs) {
    if (flags.dpo_beta) throw InputError("--dpo-beta needs records with chosen and rejected");
    return;
  }
  if (flags.router_loss > 0) throw InputError("DPO has no --router-loss; leave the flag out");
  if (!flags.out.empty() && model.is_stored_in(flags.out)) {
    throw InputError("DPO needs {} as its reference, also to resume; choose another --out",
                     flags.model);
  }
}

double default_rate(const lm::ModelFolder& model, const TrainingData& data) {
  if (data.all.has_pairs && !model.weights.empty()) return model.config.lora.rank > 0 ? 2e-5 : 1e-6;
  if (model.config.lora.rank > 0) return 2e-4;
  return model.weights.empty() ? 1e-3 : 5e-5;
}

/// Muon's steps are scaled to the size of AdamW's, so that one rate and one decay serve both.
OptimizerSpec choose_optimizer(const TrainFlags& flags, double lr) {
  const optim::AdamW adamw{.lr = lr,
                           .beta1 = flags.beta1.value_or(0.9),
                           .beta2 = flags.beta2.value_or(0.95),
                           .weight_decay = flags.weight_decay.value_or(0.1),
                           .decay_from_rank = 2};
  if (flags.optimizer != "muon") {
    if (flags.momentum)
      throw InputError("--momentum is Muon's; add --optimizer muon, or use --beta1");
    return adamw;
  }
  return optim::Muon{.lr = lr,
                     .weight_decay = adamw.weight_decay,
                     .momentum = flags.momentum.value_or(0.95),
                     .adjust_lr = optim::Muon::AdjustLr::match_rms_adamw,
                     .adamw = adamw};
}

int64_t choose_steps(const TrainFlags& flags, const lm::ModelFolder& model, const Loader& loader) {
  if (flags.epochs)
    return std::min(flags.steps.value_or(INT64_MAX), loader.steps_for(*flags.epochs));
  if (flags.steps || flags.max_time) return flags.steps.value_or(INT64_MAX);
  return model.weights.empty() ? 1000 : loader.steps_for(3);
}

/// It depends only on the data and the batch, since it changes how gradients round. Matrix products
/// lose speed below about 192 rows, but with under four microbatches a pipeline loses more, and
/// holds the activations of the whole batch. Each replica needs one.
int choose_microbatches(const TrainFlags& flags, const lm::Samples& samples, int64_t batch) {
  const int replicas = flags.cluster.replicas;
  const int64_t tokens = batch * (samples.total_work().tokens / samples.size());
  const auto usual = static_cast<int>(
      std::max(std::clamp<int64_t>(tokens / 192, 1, 8), std::min<int64_t>(tokens / 128, 4)));
  const auto count = static_cast<int>(
      std::min<int64_t>(flags.microbatches.value_or(std::max(usual, replicas)), batch));
  if (count < replicas) {
    throw InputError("--replicas {} cannot share {} microbatches; raise --batch or --microbatches",
                     replicas, count);
  }
  return count;
}

Recompute recompute_mode(const std::string& name) {
  if (name == "always") return Recompute::always;
  return name == "except-last" ? Recompute::except_last : Recompute::never;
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
  const int stages =
      flags.stages(std::min({default_stage_count(flags.cluster.threads), microbatches,
                             static_cast<int>(config.layers) * flags.cluster.replicas}));
  if (flags.cluster.nodes_file.empty()) return stages;
  return std::min(stages, static_cast<int>(lm::make_model(config).layers.size()));
}

/// A frozen table that both ends of the model use costs no time on two stages, so the planner is
/// blind to its second copy. ZB-V puts both ends on one stage, which for a large table is worth a
/// slightly longer step.
std::optional<Plan> plan_with_one_table(const Recipe& recipe) {
  constexpr int64_t large_table = 1 << 27;
  constexpr double longest_step = 1.05;
  const lm::ModelConfig& config = recipe.model.config;
  PlanOptions options = recipe.plan_options();
  const bool has_two_copies =
      config.tied && config.lora.rank > 0 && recipe.plan.placement.back() != 0;
  if (!has_two_copies || config.vocabulary * config.width < large_table || options.schedule ||
      !options.balance.empty() || config.layers < recipe.cluster.stages) {
    return {};
  }
  options.schedule = schedules::zb_v;
  Plan folded = make_plan(recipe.pipe.costs, std::vector<Capacity>(recipe.cluster.stages), options);
  if (folded.timeline.duration > longest_step * recipe.plan.timeline.duration) return {};
  return folded;
}

}  // namespace

Recipe::Recipe(const TrainFlags& flags)
    : model(read_model(flags)),
      data(flags, model),
      chat(ChatTuning::prepare(flags, data, model)),
      training_samples(data.training, data.lengths, chat.stop_after),
      validation_samples(data.validation, data.lengths),
      batch(choose_batch(flags, model, data, training_samples)),
      microbatches(choose_microbatches(flags, training_samples, batch)),
      training(training_samples, model.config, microbatches),
      validation(validation_samples, model.config, microbatches),
      loader(training, {batch, !flags.no_shuffle, static_cast<uint64_t>(flags.seed)}),
      sample_tokens(
          flags.sample.value_or(flags.data.paths.empty() && flags.model.empty() ? 400 : 0)),
      saves(!flags.out.empty()),
      steps(choose_steps(flags, model, loader)),
      cluster(flags.cluster),
      pipe(flags.pipe_options(model.weights)) {
  check_validation(flags, data, validation_samples);
  check_preferences(flags, model, data);
  if (data.has_text || flags.data.byte_tokens) model.note_byte_tokens();
  const double peak = flags.lr.value_or(default_rate(model, data));
  lr = warmup_cosine(peak, flags.min_lr.value_or(peak / 10),
                     flags.warmup.value_or(std::min<int64_t>(steps / 10, 100)), steps);
  pipe.microbatches = microbatches;
  pipe.loss = lm::packed_loss;
  if (data.all.has_pairs) prepare_dpo(flags);
  pipe.optimizer = choose_optimizer(flags, peak);
  pipe.clip = flags.clip.value_or(1);
  pipe.seed = flags.seed;
  if (flags.schedule != "auto") pipe.schedule = schedules::find(flags.schedule);
  pipe.balance = flags.layers_per_partition;
  pipe.recompute = recompute_mode(flags.recompute);
  pipe.graphs = flags.graphs;
  pipe.recovery = flags.recovery;
  if (cluster.stages == 0) cluster.stages = choose_stages(flags, model.config, pipe.microbatches);

  if (flags.balance == "time") {
    pipe.costs = timed_costs();
  } else {
    const lm::Workload work = usual_work();
    pipe.costs = flags.balance == "parameters"
                     ? parameter_costs(lm::make_model(model.config), work.tokens / microbatches,
                                       model.weights)
                     : lm::training_costs(model.config, work, microbatches, model.weights);
  }
  if (!cluster.nodes.empty()) note_activations();
  // Nodes may change the cuts, but not whether there are any that work.
  const std::vector<Capacity> alike(cluster.stages);
  plan = make_plan(pipe.costs, alike, plan_options());
  if (!shares_this_machine(*this)) return;
  if (const auto folded = plan_with_one_table(*this)) {
    plan = *folded;
    pipe.schedule = plan.schedule;
  }
  fit_memory(flags, alike);
  if (!flags.recovery.backup_bytes && !has_room_for_backups(*this)) pipe.recovery.backup_bytes = 0;
}

// Dropout would make the model differ from its reference before it has learned anything.
void Recipe::prepare_dpo(const TrainFlags& flags) {
  pipe.loss = lm::dpo_loss;
  dpo_beta = flags.dpo_beta.value_or(dpo_beta);
  for (lm::PackedSamples* samples : {&training, &validation}) samples->set_beta(dpo_beta);
  if (!flags.dropout) set_dropout(model.config, 0);
}

// Over slow links the planner may keep more microbatches in flight, so it must know their size.
void Recipe::note_activations() {
  const Footprints footprints = MemoryEstimator(*this).largest_microbatch();
  for (size_t layer = 0; Cost & cost : pipe.costs)
    cost.activation_bytes = footprints.at(layer++).kept;
}

std::vector<Capacity> Recipe::survey(Cluster& nodes) const {
  std::vector<Capacity> stages = troupe::survey(nodes, pipe.devices);
  stages.resize(std::min(stages.size(), pipe.costs.size()));  // Further nodes are spares.
  return stages;
}

void Recipe::fit_memory(const TrainFlags& flags, const std::vector<Capacity>& stages) {
  const Recompute chosen = choose_recompute(flags, *this, stages);
  if (chosen == pipe.recompute) return;
  pipe.recompute = chosen;
  recomputes_to_fit = true;
  plan = make_plan(pipe.costs, std::vector<Capacity>(cluster.stages), plan_options());
}

lm::Workload Recipe::usual_work() const {
  const double share = static_cast<double>(batch) / static_cast<double>(training.size());
  const auto part = [&](int64_t all) { return std::llround(share * static_cast<double>(all)); };
  const lm::Workload& all = training_samples.total_work();
  return {part(all.tokens), part(all.labels), part(all.pairs)};
}

Batch Recipe::usual_microbatch() const {
  const lm::Workload work = usual_work();
  const int64_t attended = work.pairs / work.tokens;
  std::vector<Example> samples;
  for (int64_t left = std::max<int64_t>(work.tokens / microbatches, 1); left > 0;
       left -= attended) {
    const int64_t length = std::min(left, attended);
    const Tensor targets = full({length}, ignore_index, DType::i64);
    targets.slice(0, 0, std::max<int64_t>(length * work.labels / work.tokens, 1)).copy_(0);
    samples.push_back({zeros({length}, DType::i64), targets});
  }
  return lm::PackedBatch::pack(samples).to_batch();
}

std::vector<Cost> Recipe::timed_costs() const {
  const int threads =
      cluster.threads > 0 ? cluster.threads : std::max(available_cores() / cluster.stages, 1);
  return lm::timed_training_costs(model.config, usual_microbatch(), threads, model.weights);
}

std::vector<std::string> Recipe::description() const {
  std::vector<std::string> lines = describe_corpus(data.all, data.format);
  std::ranges::move(describe_samples(training_samples, data.training, data.lengths),
                    std::back_inserter(lines));
  if (validation.size() > 0) {
    std::vector held_out = describe_samples(validation_samples, data.validation, data.lengths);
    if (!data.is_split)
      std::ranges::move(describe_remarks(data.validation), std::back_inserter(held_out));
    const std::string source = data.is_split ? "the end" : describe_files(data.validation);
    for (const std::string& line : held_out)
      lines.push_back(fmt::format("held out, from {}: {}", source, line));
  }
  if (!chat.trained_rows.empty()) {
    std::vector<std::string_view> tokens;
    for (const int64_t id : chat.trained_rows) tokens.push_back(data.format.tokenizer.bytes_of(id));
    lines.push_back(
        fmt::format("the adapter also trains the rows of {}, which are new to the model",
                    fmt::join(tokens, ", ")));
  }
  const double epochs = std::round(100 * static_cast<double>(steps) * static_cast<double>(batch) /
                                   static_cast<double>(training.size())) /
                        100;
  lines.push_back(steps == INT64_MAX
                      ? fmt::format("batches of {}, until --max-time; an epoch is {}", batch,
                                    count_of(loader.steps_for(1), "step", "steps"))
                      : fmt::format("{} with batches of {}: {} {}",
                                    count_of(steps, "step", "steps"), batch, epochs,
                                    epochs == 1 ? "epoch" : "epochs"));
  if (data.all.has_pairs) lines.push_back(fmt::format("the loss is DPO's, with beta {}", dpo_beta));
  if (recomputes_to_fit) {
    lines.push_back(fmt::format(
        "using --recompute {}, since the activations would not fit in the free memory otherwise",
        pipe.recompute == Recompute::always ? "always" : "except-last"));
  }
  return lines;
}

PlanOptions Recipe::plan_options() const {
  const int share = (pipe.microbatches + cluster.replicas - 1) / cluster.replicas;
  return {share, pipe.schedule, pipe.balance, pipe.recompute};
}

}  // namespace troupe::cli
