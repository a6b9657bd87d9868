#include <algorithm>
#include <cstdio>

#include <fmt/ranges.h>

#include "commands/commands.hpp"
#include "inputs/inputs.hpp"
#include "inputs/memory_check.hpp"
#include "run/checkpoints.hpp"
#include "run/model_source.hpp"
#include "run/recorder.hpp"
#include "run/reference.hpp"
#include "run/run_folder.hpp"
#include "troupe/actors/interrupt.hpp"
#include "troupe/lm/generator.hpp"

namespace troupe::cli {
namespace {

constexpr int most_skipped_in_a_row = 10;
constexpr int64_t batches_per_interim_evaluation = 20;

/// Refuses a --metrics or --trace path that would overwrite the data, or the other log.
void check_logs(const TrainFlags& flags) {
  using Named = std::pair<const char*, std::filesystem::path>;
  const Named metrics{"--metrics", flags.metrics};
  const Named trace{"--trace", flags.trace};
  std::vector<Named> others{metrics};
  for (const std::filesystem::path& path : flags.data.paths) others.emplace_back("--data", path);
  for (const std::filesystem::path& path : flags.val_data) others.emplace_back("--val-data", path);
  for (const Named& log : {metrics, trace}) {
    for (const Named& other : others) {
      if (log == other || log.second.empty() || other.second.empty()) continue;
      if (!is_within(log.second, other.second)) continue;
      throw InputError("{} {} would be part of {} {}; choose another path", log.first,
                       log.second.string(), other.first, other.second.string());
    }
  }
}

class Trainer {
 public:
  Trainer(const TrainFlags& flags, const lm::SaveOptions& saving, Recipe& recipe,
          const CheckpointOptions& checkpoints)
      : flags_(&flags),
        saving_(saving),
        recipe_(&recipe),
        recorder_(flags, recipe),
        cluster_(recipe.cluster),
        pipe_(cluster_, lm::model_spec(recipe.model.config), prepare_pipe(checkpoints)) {}

  void run() {
    if (pipe_.steps() > recipe_->steps && (flags_->steps || flags_->epochs)) {
      throw InputError("the run in {} is at step {} already, which is past its end at step {}",
                       flags_->out.string(), pipe_.steps(), recipe_->steps);
    }
    if (!flags_->out.empty()) clear_run_folder(*flags_, recipe_->model);
    reference_.save();
    introduce();
    try {
      fit();
      if (recipe_->validation.size() > 0) evaluate(recipe_->validation);
    } catch (...) {
      recorder_.write_report("Unfinished: " + current_error());
      throw;
    }
    recorder_.write_report("Finished.");
    print_sample();
  }

 private:
  PipeOptions prepare_pipe(const CheckpointOptions& checkpoints) {
    const std::vector<Capacity> stages = recipe_->survey(cluster_);
    if (!shares_this_machine(*recipe_)) recipe_->fit_memory(*flags_, stages);
    for (const std::string& line : memory_warnings(*recipe_, cluster_, stages))
      recorder_.note(line);
    if (recipe_->data.all.has_pairs) {
      expect_same_run(checkpoints);  // The pipe would say so only after all the scoring.
      if (!flags_->out.empty()) {
        reference_ = {flags_->out / reference_file, *recipe_, checkpoints};
      }
      reference_.measure(cluster_, *recipe_);
    }
    PipeOptions options = recipe_->pipe;
    options.checkpoints = checkpoints;
    options.on_event = [this](const PipeEvent& event) {
      recorder_.event(event);
      if (event.kind == PipeEvent::Kind::rollback) show_stages();
    };
    options.on_replay = [this](const StepResult& step) { recorder_.step(step); };
    return options;
  }

  void show_stages() {
    for (int stage = 0; const Cluster::Worker& worker : pipe_.workers()) {
      const Device device = pipe_.devices().at(stage);
      recorder_.note(fmt::format("stage {} is on {}{}", stage++, worker.name,
                                 device.is_cpu() ? "" : fmt::format(", with {}", device)));
    }
  }

  void introduce() {
    const bool adapts = recipe_->model.config.lora.rank > 0;
    int64_t parameters = 0;
    for (const auto& [name, tensor] : pipe_.weights()) {
      if (!adapts || recipe_->model.config.lora.trains(name)) parameters += tensor.shape.product();
    }
    const std::string subject =
        fmt::format("{:.3g}M {}parameters, from {} weights, on {}",
                    static_cast<double>(parameters) / 1e6, adapts ? "LoRA " : "",
                    recipe_->model.weights.empty() ? "random" : "saved", recipe_->data.all.name);
    for (const std::string& line : recipe_->description()) recorder_.note(line);
    recorder_.note("training " + subject);
    const Plan& plan = pipe_.plan();
    recorder_.note(fmt::format("schedule {}, {}, layers cut as {}", plan.schedule_name,
                               count_of(recipe_->pipe.microbatches, "microbatch", "microbatches"),
                               fmt::join(plan.balance, ",")));
    if (const int replicas = recipe_->cluster.replicas; replicas > 1) {
      recorder_.note(fmt::format("{} replicas of that pipeline", replicas));
    }
    show_stages();
    for (const Cluster::Worker& worker : cluster_.workers()) {
      if (std::ranges::count(pipe_.workers(), worker.place, &Cluster::Worker::place) > 0) continue;
      recorder_.note(fmt::format("{} is a spare", worker.name));
    }
    if (flags_->out.empty())
      recorder_.note("nothing will be saved; pass --out DIR to keep the model");
    recorder_.begin(subject, pipe_.steps() >= recipe_->steps);
  }

  void fit() {
    const int64_t earlier_steps = pipe_.steps();
    try {
      pipe_.fit(recipe_->loader,
                {.steps = recipe_->steps,
                 .lr = recipe_->lr,
                 .on_step = [this](const StepResult& step) { return review(step); }});
    } catch (const Interrupted&) {
      save_interrupted();
      throw;
    }
    recorder_.note(fmt::format("trained {} in {}",
                               count_of(pipe_.steps() - earlier_steps, "step", "steps"),
                               format_duration(recorder_.elapsed())));
    recorder_.summarize();
    if (!flags_->out.empty()) save_trained();
  }

  void save_trained() try { save(pipe_.weights()); } catch (const InputError& error) {
    throw InputError("{}; the checkpoint is kept, and --resume saves it again", error.what());
  }

  void save(const Weights& weights, const std::string& which = "") {
    lm::save_model(recipe_->model, flags_->out, weights, saving_);
    recorder_.note(fmt::format("saved the model in {}{}", flags_->out.string(), which));
  }

  /// Saves the model from the checkpoint that the signal has caused, and not from the stages, since
  /// the nodes may have received the signal too.
  void save_interrupted() try {
    const Weights weights = checkpoint_weights(flags_->out / checkpoints_folder);
    if (weights.empty()) return;
    const int64_t step = peek_checkpoint(flags_->out / checkpoints_folder).value().steps;
    save(weights, step == pipe_.steps() ? "" : fmt::format(", as it was at step {}", step));
  } catch (const std::exception& error) {
    recorder_.note(error.what());
  }

  /// Returns whether to go on.
  bool review(const StepResult& result) {
    const bool is_last = result.step == recipe_->steps ||
                         (flags_->max_time && recorder_.elapsed() >= *flags_->max_time);
    recorder_.step(result);
    skipped_ = result.applied ? 0 : skipped_ + 1;
    if (skipped_ == most_skipped_in_a_row || (is_last && skipped_ > 0)) {
      throw Error("the loss or its gradient has not been finite since step {}; try a lower --lr",
                  result.step - skipped_ + 1);
    }
    if (!result.applied)
      recorder_.note(fmt::format("step {} is skipped: it is not finite", result.step));
    if (!is_last && flags_->eval_every && result.step % *flags_->eval_every == 0) {
      lm::PackedSamples some(recipe_->validation_samples, recipe_->model.config,
                             recipe_->microbatches,
                             batches_per_interim_evaluation * recipe_->batch);
      some.set_beta(recipe_->dpo_beta);
      evaluate(some);
    }
    return !is_last;
  }

  void evaluate(const Dataset& samples) {
    recorder_.validation(pipe_.steps(), pipe_.evaluate(samples, recipe_->batch).loss);
  }

  void print_sample() {
    if (recipe_->sample_tokens == 0) return;
    recorder_.note("a sample:");
    const auto start = recipe_->training.get(0).input.tensor()[0].item<int64_t>();
    const lm::Request request{.prompt = {start},
                              .max_tokens = recipe_->sample_tokens,
                              .sampling = {.seed = recipe_->pipe.seed},
                              .sliding_context = recipe_->training_samples.longest()};
    const lm::Ids ids = lm::Generator(pipe_, recipe_->model.config).generate({request}).front();
    std::string text;
    for (const int64_t id : ids) text += recipe_->data.format.tokenizer.bytes_of(id);
    fmt::print("{}\n", without_controls(text));
  }

  const TrainFlags* flags_;
  lm::SaveOptions saving_;
  Recipe* recipe_;
  Recorder recorder_;
  ReferenceScores reference_;
  Cluster cluster_;
  Pipe pipe_;
  int skipped_ = 0;
};

/// A resumed run whose frozen weights are gone says so, in place of the error that this causes.
Recipe read_recipe(const TrainFlags& flags) try {
  return Recipe(flags);
} catch (const InputError&) {
  if (const auto saved = resumed_checkpoint(flags)) expect_source(flags.model, *saved);
  throw;
}

}  // namespace

void train(const TrainFlags& given, SaveFlags saving) try {
  TrainFlags flags = completed(given);
  if (const auto saved = resumed_checkpoint(flags)) saving.inherit(saved->notes, flags.settings);
  check_logs(flags);
  Recipe recipe = read_recipe(flags);
  const CheckpointOptions checkpoints = prepare_checkpoints(flags, saving, recipe);
  Trainer(flags, saving.options(), recipe, checkpoints).run();
} catch (const ChangedSource& change) {
  throw InputError("{}, as --model or as the base_model_name_or_path of an adapter there",
                   change.what());
} catch (const ChangedRun& change) {
  throw InputError("{}; --config {} gives the run's own flags", change.what(),
                   (given.out / settings_file).string());
}

}  // namespace troupe::cli
