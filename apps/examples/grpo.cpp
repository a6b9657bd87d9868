// Reinforcement learning for a language model, as an actor app: GRPO, by Shao and others (2024).
// The model learns to answer small sums rightly and briefly, which a program can check.
//
//     grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --out adapter
//
//                  ┌────────────────────── new weights ──────────────────────┐
//                  ▼                                                         │
//     sums ─▶ generators ── answers ──▶ judges ── rewards ──▶ learner: stage ─▶ stage
//
// Each sum gets a group of answers. Those that beat their group's mean reward become likelier, and
// the others less likely. Kill any worker but the first while it runs: its generator starts again
// elsewhere with the latest weights, another takes over its sums, and the run ends with the same
// bits.

#include <cmath>
#include <cstdio>
#include <random>

#include <unistd.h>

#include "troupe/actors/caf.hpp"
#include "troupe/actors/program.hpp"
#include "troupe/lm/generator.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/tensor/ops.hpp"

using namespace troupe;  // NOLINT(google-build-using-namespace)

namespace {

constexpr auto policy_loss = "policy gradient";

struct Settings {
  std::string model = "HuggingFaceTB/SmolLM2-135M-Instruct";
  std::string out;
  int steps = 40;
  int sums = 4;     // In each step.
  int answers = 8;  // To each sum.
  int max_tokens = 12;
  double lr = 3e-4;
  TROUPE_FIELDS(model, out, steps, sums, answers, max_tokens, lr)
};

/// Only a LoRA adapter learns, so only that has to travel.
lm::ModelFolder open_policy(const Settings& settings) {
  lm::ModelFolder policy = lm::ModelFolder::open(settings.model, lm::Hub::from_environment());
  if (policy.config.lora.rank == 0) policy.add_adapter({.rank = 8, .alpha = 16});
  return policy;
}

// -- Messages ------------------------------------------------------------------------------------

struct Sum {
  int a = 0, b = 0;
  uint64_t seed = 0;
  TROUPE_MESSAGE("sum", a, b, seed)
};

/// A sum, and what the model has answered.
struct Answers {
  Sum sum;
  lm::Ids prompt;
  std::vector<lm::Ids> ids;
  std::vector<std::string> texts;
  TROUPE_MESSAGE("answers", sum, prompt, ids, texts)
};

struct Judged {
  Answers answers;
  std::vector<double> rewards;
  TROUPE_FIELDS(answers, rewards)
};

struct Adapter {
  Weights weights;
  TROUPE_MESSAGE("adapter", weights)
};

struct Learn {
  std::vector<Judged> groups;
  TROUPE_MESSAGE("learn", groups)
};

struct Save {
  std::string folder;
  TROUPE_MESSAGE("save", folder)
};

// -- Generators ----------------------------------------------------------------------------------

class Answerer : public rpc::Actor {
 public:
  Answerer(caf::actor_config& config, Settings settings)
      : Actor(config), settings_(std::move(settings)) {
    if (const auto latest = saved_state<Weights>()) load(*latest);
  }

  caf::behavior make_behavior() override {
    return handlers([this](const Sum& sum) { return answer(sum); },
                    [this](const Adapter& adapter) {
                      load(adapter.weights);
                      return save_state(adapter.weights);
                    });
  }

 private:
  /// The pipe leaves those weights alone that are already its own.
  void load(const Weights& adapter) {
    Weights all = pipe_.weights();
    for (const auto& [name, weight] : adapter) all.at(name) = weight;
    pipe_.load(all);
  }

  /// The answers are drawn at once, and share the prompt's keys and values.
  Answers answer(const Sum& sum) {
    const std::string question = fmt::format("What is {} + {}?", sum.a, sum.b);
    Answers answers{sum, format_.tokenizer.encode(
                             format_.chat_prompt({{"system", "Be brief."}, {"user", question}}))};
    std::vector<lm::Request> requests(settings_.answers);
    for (uint64_t i = 0; lm::Request & request : requests) {
      const lm::Sampling sampling{.temperature = 1, .seed = random_key({sum.seed, i++})};
      request = {answers.prompt, settings_.max_tokens, sampling, stops_};
    }
    answers.ids = generator_.generate(requests);
    for (const lm::Ids& ids : answers.ids) {
      std::string& text = answers.texts.emplace_back();
      for (const int64_t id : ids) {
        if (std::ranges::count(stops_, id) == 0) text += format_.tokenizer.bytes_of(id);
      }
    }
    return answers;
  }

  Settings settings_;
  lm::ModelFolder policy_ = open_policy(settings_);
  lm::TextFormat format_ = policy_.text_format();
  lm::Ids stops_ = format_.stops();
  Cluster cluster_{{.stages = 1, .in_process = true, .threads = 1}};
  Pipe pipe_{cluster_, lm::model_spec(policy_.config),
             lm::for_generating({.weights = policy_.weights}, policy_.config)};
  lm::Generator generator_{pipe_, policy_.config};
};

// -- Rewards -------------------------------------------------------------------------------------

/// 0 unless the last number in `text` is right; then 1 for the number alone, and less with more
/// words.
double reward_for(const Sum& sum, const std::string& text) {
  constexpr auto digits = "0123456789";
  const size_t end = text.find_last_of(digits) + 1;
  if (end == 0) return 0;
  const size_t begin = text.find_last_not_of(digits, end - 1) + 1;
  if (text.substr(begin, end - begin) != std::to_string(sum.a + sum.b)) return 0;
  return 1 / (1 + 0.1 * static_cast<double>(text.size() - (end - begin)));
}

class Judge : public rpc::Actor {
 public:
  using Actor::Actor;
  caf::behavior make_behavior() override {
    return handlers([](const Answers& answers) {
      Judged judged{answers};
      for (const std::string& text : answers.texts) {
        judged.rewards.push_back(reward_for(answers.sum, text));
      }
      return judged;
    });
  }
};

// -- The learner ---------------------------------------------------------------------------------

/// Each batch makes one step, so GRPO's ratio of probabilities is 1, and its clipping never acts.
/// What is left is each token's log-probability times its answer's advantage.
Loss weigh_tokens(const Batch& log_probabilities, const Batch& advantages) {
  return {-sum(log_probabilities.tensor() * advantages.tensor()), advantages.tensor().numel()};
}

/// One group as a microbatch; empty if all its answers are equally good, and so teach nothing.
std::optional<Example> microbatch_of(const Judged& group) {
  const Tensor rewards = tensor(group.rewards);
  if (max(rewards).item() == min(rewards).item()) return std::nullopt;
  const Tensor advantages = (rewards - mean(rewards)) / (stddev(rewards) + 1e-4);
  const Tensor prompt = tensor(group.answers.prompt);
  std::vector<Example> samples;
  Tensors by_token;
  for (const lm::Ids& ids : group.answers.ids) {
    const Tensor answer = tensor(ids);
    const Tensor unlearned = full({prompt.numel() - 1}, ignore_index, DType::i64);
    by_token.push_back(advantages[std::ssize(samples)].to(DType::f32).expand(answer.shape()));
    samples.push_back({cat({prompt, answer}).slice(0, 0, -1), cat({unlearned, answer})});
  }
  lm::PackedBatch packed = lm::PackedBatch::pack(samples);
  packed.gives_log_probabilities = true;
  return Example{packed.to_batch(), cat(by_token)};
}

class Learner : public rpc::Actor {
 public:
  Learner(caf::actor_config& config, Settings settings)
      : Actor(config), settings_(std::move(settings)) {}

  caf::behavior make_behavior() override {
    return handlers([this](const Learn& lesson) { return learn(lesson.groups); },
                    [this](const Save& save) { policy_.write(save.folder, pipe_.weights()); });
  }

 private:
  Adapter learn(const std::vector<Judged>& groups) {
    std::vector<Batch> inputs;
    std::vector<Batch> targets;
    for (const Judged& group : groups) {
      if (const std::optional<Example> microbatch = microbatch_of(group)) {
        inputs.push_back(microbatch->input);
        targets.push_back(microbatch->target);
      }
    }
    if (!inputs.empty()) pipe_.train_step(Batch::dealt(inputs), Batch::dealt(targets));
    Adapter adapter;
    for (const auto& [name, weight] : pipe_.weights()) {
      if (policy_.config.lora.trains(name)) adapter.weights[name] = LazyTensor::of(weight.read());
    }
    return adapter;
  }

  Settings settings_;
  lm::ModelFolder policy_ = open_policy(settings_);
  // To put the stages on other machines, give their addresses as `nodes`.
  Cluster cluster_{{.stages = 2, .in_process = true}};
  Pipe pipe_{cluster_,
             lm::model_spec(policy_.config),
             {.microbatches = settings_.sums,
              .loss = policy_loss,
              .optimizer = optim::AdamW{.lr = settings_.lr, .weight_decay = 0},
              .clip = 1,
              .weights = policy_.weights}};
};

// -- The loop ------------------------------------------------------------------------------------

void report(int step, const std::vector<Judged>& groups) {
  std::vector<double> rewards;
  for (const Judged& group : groups) std::ranges::copy(group.rewards, std::back_inserter(rewards));
  const Answers& first = groups.front().answers;
  fmt::print("step {}: reward {:.3f}; {} + {}? {}\n", step, mean(tensor(rewards)).item(),
             first.sum.a, first.sum.b, printable(first.texts.front()));
}

void train(const Settings& settings) {
  if (lm::ModelFolder::occupies(settings.out) && !settings.out.empty()) {
    throw InputError("{} holds a model already; choose another --out", settings.out);
  }
  open_policy(settings);  // A wrong name is better reported once than by every actor.
  const rpc::Child learner = rpc::child<Learner>("learner", settings).only_on({0});
  const rpc::Child generators = rpc::child<Answerer>("generator", settings).copies(2).on({1, 2});
  const rpc::Child judges = rpc::child<Judge>("judge").copies(2);
  rpc::supervise("grpo", {learner, generators, judges}).wait();
  const rpc::ActorPool answering(generators.group());
  const rpc::ActorPool judging(judges.group());

  std::mt19937_64 random;  // NOLINT(bugprone-random-generator-seed): every run asks the same sums.
  for (int step = 1; step <= settings.steps; ++step) {
    std::vector<rpc::Future<Answers>> drawing(settings.sums);
    for (auto& answers : drawing) {
      const auto digit = [&] { return static_cast<int>(random() % 10); };
      answers = answering.ask<Answers>(Sum{digit(), digit(), random()});
    }
    std::vector<rpc::Future<Judged>> verdicts;
    verdicts.reserve(drawing.size());
    for (const auto& answers : drawing) verdicts.push_back(judging.ask<Judged>(answers.wait()));
    const std::vector<Judged> groups = rpc::when_all(verdicts).wait();
    report(step, groups);

    const Adapter adapter = learner.handle().ask<Adapter>(Learn{groups}).wait();
    generators.group().gather<void>(adapter, {.retries = 3}).wait();
  }
  if (!settings.out.empty()) learner.handle().ask(Save{settings.out}).wait();
}

}  // namespace

int main(int argc, char** argv) {
  ::setlinebuf(stdout);
  lm::register_models();
  register_loss(policy_loss, weigh_tokens);
  register_messages<Sum, Answers, Adapter, Learn, Save>();
  rpc::register_actor<Answerer, Settings>("Answerer", caf::detached);
  rpc::register_actor<Judge>("Judge");
  rpc::register_actor<Learner, Settings>("Learner", caf::detached);

  Program program("Teaches a language model to answer sums briefly, by GRPO");
  Command command = program.top();
  Settings settings;
  rpc::Options workers{.workers = 3, .restarts = 100};
  command.option("--model", "MODEL", "A folder, or ORG/NAME on the Hub",
                 [&](const std::string& text) { settings.model = text; });
  command.option("--out", "DIR", "Where to save the adapter",
                 [&](const std::string& text) { settings.out = text; });
  command.option("--steps", settings.steps, {1, 1e6}, "Steps to take");
  command.option("--answers", settings.answers, {2, 256}, "Answers to each sum");
  command.option("--lr", settings.lr, {}, "The learning rate");
  rpc::add_options(command, workers);
  command.action([&] {
    rpc::init(workers);
    fmt::print("{} is up, as process {}\n", rpc::self().name, ::getpid());
    if (rpc::self().rank == 0) train(settings);
    if (const auto failures = rpc::join(); !failures.empty()) throw NodeError(failures.front());
  });
  const int status = program.run(argc, argv);
  rpc::leave();
  return status;
}
