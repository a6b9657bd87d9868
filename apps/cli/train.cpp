#include <algorithm>
#include <cstdio>

#include <fmt/ranges.h>

#include "checkpoints.hpp"
#include "commands.hpp"
#include "inputs.hpp"
#include "metrics.hpp"
#include "progress.hpp"
#include "recipe.hpp"
#include "troupe/lm/sample.hpp"

namespace troupe::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int most_skipped_in_a_row = 10;
constexpr int64_t batches_per_interim_evaluation = 20;

/// Samples that are spread evenly over another dataset.
class Spread final : public Dataset {
 public:
  Spread(const Dataset& all, int64_t most) : all_(&all), size_(std::min(most, all.size())) {}
  int64_t size() const override { return size_; }
  Example get(int64_t index) const override { return all_->get(index * all_->size() / size_); }

 private:
  const Dataset* all_;
  int64_t size_;
};

class Trainer {
 public:
  Trainer(const TrainFlags& flags, const Recipe& recipe, const CheckpointOptions& checkpoints)
      : flags_(&flags),
        recipe_(&recipe),
        metrics_(flags.metrics),
        progress_(recipe.steps, tokens_per_step(), flags.max_time),
        cluster_(recipe.cluster),
        pipe_(cluster_, lm::model_spec(recipe.model.config), pipe_options(checkpoints)) {}

  void run() {
    introduce();
    const int64_t earlier_steps = pipe_.steps();
    start_ = last_step_ = Clock::now();
    pipe_.fit(recipe_->loader,
              {.steps = recipe_->steps,
               .lr = recipe_->lr,
               .on_step = [this](const StepResult& step) { return review(step); }});
    progress_.note(fmt::format("trained {} steps in {}", pipe_.steps() - earlier_steps,
                               format_duration(Clock::now() - start_)));
    if (!flags_->out.empty()) {
      recipe_->model.write(flags_->out, pipe_.weights());
      progress_.note(fmt::format("saved the model in {}", printable(flags_->out.string())));
    }
    if (recipe_->validation.size() > 0) evaluate(recipe_->validation);
    print_sample();
  }

 private:
  int64_t tokens_per_step() const { return flags_->batch * recipe_->seq; }

  PipeOptions pipe_options(const CheckpointOptions& checkpoints) {
    PipeOptions options = recipe_->pipe;
    options.checkpoints = checkpoints;
    options.on_event = [this](const PipeEvent& event) {
      if (event.kind != PipeEvent::Kind::checkpoint) progress_.note(printable(event.text));
      if (event.kind == PipeEvent::Kind::rollback) show_stages();
    };
    options.on_replay = [this](const StepResult& step) { record(step); };
    return options;
  }

  void show_stages() {
    for (int stage = 0; const Cluster::Worker& worker : pipe_.workers()) {
      const Device device = pipe_.devices().at(stage);
      progress_.note(fmt::format("stage {} is on {}{}", stage++, printable(worker.name),
                                 device.is_cpu() ? "" : fmt::format(", with {}", device)));
    }
  }

  void introduce() {
    const bool adapts = recipe_->model.config.lora.rank > 0;
    int64_t parameters = 0;
    for (const auto& [name, tensor] : pipe_.weights()) {
      if (!adapts || lm::is_lora(name)) parameters += tensor.shape.product();
    }
    progress_.note(fmt::format("training {:.3g}M {}parameters, from {} weights, on {} ({} tokens)",
                               static_cast<double>(parameters) / 1e6, adapts ? "LoRA " : "",
                               recipe_->model.weights.empty() ? "random" : "saved",
                               printable(recipe_->corpus.name), recipe_->corpus.tokens()));
    const Plan& plan = pipe_.plan();
    progress_.note(fmt::format("schedule {}, {} microbatches, layers cut as {}", plan.schedule_name,
                               recipe_->pipe.microbatches, fmt::join(plan.balance, ",")));
    if (const int replicas = recipe_->cluster.replicas; replicas > 1) {
      progress_.note(fmt::format("{} replicas of {} stages", replicas, recipe_->cluster.stages));
    }
    show_stages();
    for (size_t i = pipe_.workers().size(); i < cluster_.workers().size(); ++i) {
      progress_.note(fmt::format("{} is a spare", printable(cluster_.workers()[i].name)));
    }
    if (flags_->out.empty())
      progress_.note("nothing will be saved; pass --out DIR to keep the model");
  }

  void record(const StepResult& result) {
    const Clock::time_point now = Clock::now();
    const Seconds took = now - std::exchange(last_step_, now);
    metrics_.add(result.step,
                 {{"loss", result.loss},
                  {"grad_norm", result.grad_norm},
                  {"lr", result.lr},
                  {"step_s", took.count()},
                  {"tokens_per_s", static_cast<double>(tokens_per_step()) / took.count()}});
    progress_.step(result.step, result.loss, took, now - start_);
  }

  /// Returns whether to go on.
  bool review(const StepResult& result) {
    record(result);
    const bool is_last = result.step == recipe_->steps ||
                         (flags_->max_time && last_step_ - start_ >= *flags_->max_time);
    skipped_ = result.applied ? 0 : skipped_ + 1;
    if (skipped_ == most_skipped_in_a_row || (is_last && skipped_ > 0)) {
      throw Error("the loss or its gradient has not been finite since step {}; try a lower --lr",
                  result.step - skipped_ + 1);
    }
    if (!result.applied)
      progress_.note(fmt::format("step {} is skipped: it is not finite", result.step));
    if (!is_last && flags_->eval_every && result.step % *flags_->eval_every == 0) {
      evaluate(Spread(recipe_->validation, batches_per_interim_evaluation * flags_->batch));
    }
    return !is_last;
  }

  void evaluate(const Dataset& samples) {
    const double loss = pipe_.evaluate(samples, flags_->batch).loss;
    metrics_.add(pipe_.steps(), {{"val_loss", loss}});
    progress_.note(fmt::format("step {}  validation loss {:.4f}", pipe_.steps(), loss));
  }

  void print_sample() {
    if (!recipe_->sample_tokenizer) return;
    progress_.note("a sample:");
    const auto start = recipe_->training.get(0).input.tensor()[0].item<int64_t>();
    const lm::SampleOptions options{.tokens = recipe_->sample_tokens,
                                    .context = recipe_->seq,
                                    .seed = recipe_->pipe.seed,
                                    .cache = true};
    std::string text;
    for (const int64_t id : lm::sample(pipe_, {start}, options)) {
      text += recipe_->sample_tokenizer->bytes_of(id);
    }
    fmt::print("{}\n", without_controls(text));
  }

  const TrainFlags* flags_;
  const Recipe* recipe_;
  MetricsLog metrics_;
  Progress progress_;
  Cluster cluster_;
  Pipe pipe_;
  Clock::time_point start_, last_step_;
  int skipped_ = 0;
};

}  // namespace

void train(const TrainFlags& given) {
  const TrainFlags flags = with_resumed_rounding(given);
  const Recipe recipe(flags);
  const CheckpointOptions checkpoints = prepare_checkpoints(flags, recipe);
  if (!flags.out.empty() && recipe.corpus.has_conversations) warn_if_no_chat_template(recipe.model);
  Trainer(flags, recipe, checkpoints).run();
}

}  // namespace troupe::cli
