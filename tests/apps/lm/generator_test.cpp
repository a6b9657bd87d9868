#include "troupe/lm/generator.hpp"

#include <csignal>
#include <random>

#include <gmock/gmock.h>

#include "cli.hpp"
#include "generation/scheduler.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/pipeline/chain.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/paged_attention.hpp"

namespace troupe::test {
namespace {

TEST(Sampling, DrawsFollowTemperatureTopKAndTopP) {
  const auto logits = log(tensor({0.1, 0.4, 0.2, 0.3})).to_vector<float>();
  const auto shares = [&](const lm::Sampling& sampling) {
    constexpr int draws = 4000;
    std::vector<double> counts(4);
    for (int i = 0; i < draws; ++i) counts.at(lm::draw_token(logits, {sampling, i})) += 1.0 / draws;
    return tensor(counts);
  };
  const auto are = [](const Tensor& found, const std::vector<double>& weights) {
    return close(found, tensor(weights) / sum(tensor(weights)), 0.2, 0);
  };
  EXPECT_TRUE(are(shares({.temperature = 1}), {1, 4, 2, 3}));
  EXPECT_TRUE(are(shares({.temperature = 0.5, .top_k = 3}), {0, 16, 4, 9}));
  EXPECT_TRUE(are(shares({.temperature = 0}), {0, 1, 0, 0}));
  EXPECT_TRUE(are(shares({.temperature = 1, .top_p = 0.6}), {0, 4, 0, 3}));
  EXPECT_TRUE(are(shares({.temperature = 1, .top_k = 2, .top_p = 0.5}), {0, 1, 0, 0}));
  EXPECT_TRUE(are(shares({.temperature = 1, .top_p = 0}), {0, 1, 0, 0}));
  EXPECT_TRUE(are(shares({.temperature = 1, .min_p = 0.4}), {0, 4, 2, 3}));
  EXPECT_EQ(lm::draw_token(std::vector<float>{1, NAN}, {}), lm::no_token);
}

TEST(Sampling, PresenceAndFrequencyCountOnlyTheDrawnTokens) {
  const auto greedy = [](lm::Sampling sampling, int64_t drawn) {
    sampling.temperature = 0;
    return lm::draw_token(std::vector<float>{3, 2, 0}, {sampling, drawn, {0, 0, 0}});
  };
  EXPECT_EQ(greedy({.presence_penalty = 1.5}, 0), 0);
  EXPECT_EQ(greedy({.presence_penalty = 1.5}, 1), 1);
  EXPECT_EQ(greedy({.frequency_penalty = 0.6}, 1), 0);
  EXPECT_EQ(greedy({.frequency_penalty = 0.6}, 2), 1);
  EXPECT_EQ(greedy({.repetition_penalty = 2}, 0), 1);
  EXPECT_EQ(greedy({.logit_bias = {{2, 4}}}, 0), 2);
}

/// Stands for the stages. Its token is a hash of all that the sequence finds in its pages.
class PageChecker {
 public:
  static int64_t token_after(const lm::Ids& text) {
    uint64_t hash = 0;
    for (const int64_t id : text) hash = random_key({hash, static_cast<uint64_t>(id)});
    return static_cast<int64_t>(hash % 1000);
  }

  lm::Ids run(const lm::SequenceScheduler::Pass& pass) {
    slots_.resize(pass.group.cache_pages * page_tokens);
    lm::Ids tokens;
    for (auto next = pass.ids.begin(); const lm::Segment& part : pass.group.segments) {
      const PagedSequence sequence{part.cached, part.length, part.pages};
      for (int64_t i = 0; i < part.length; ++i)
        slots_.at(sequence.slot_of(part.cached + i)) = *next++;
    }
    for (const lm::Segment& part : pass.group.segments) {
      const PagedSequence sequence{part.cached, part.length, part.pages};
      lm::Ids text(part.cached + part.length);
      for (int64_t i = 0; int64_t& id : text) id = slots_.at(sequence.slot_of(i++));
      if (part.draw) tokens.push_back(token_after(text));
    }
    return tokens;
  }

 private:
  lm::Ids slots_;
};

void check_random_history(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto below = [&](uint64_t bound) { return static_cast<int64_t>(random() % bound); };
  const int64_t pages = 1 + below(15);
  const int64_t stages = 1 + below(3);
  lm::SequenceScheduler scheduler({.sequences = 1 + below(6),
                                   .pages = pages,
                                   .pages_alone = 4,
                                   .positions = 128,
                                   .group_tokens = 1 + below(80)});
  PageChecker checker;
  std::deque<lm::Ids> results;
  std::map<uint64_t, lm::Ids> texts;
  for (int turn = 0; turn < 60 || !texts.empty(); ++turn) {
    ASSERT_LT(turn, 20'000) << "it never ends";
    if (turn < 60 && below(3) == 0) {
      lm::Request request{.prompt = lm::Ids(1 + below(100), 7), .max_tokens = 1 + below(50)};
      request.prompt[below(request.prompt.size())] = below(3);
      texts[scheduler.add(request)] = request.prompt;
    }
    if (turn < 60 && below(15) == 0 && !texts.empty()) {
      scheduler.cancel(texts.extract(std::next(texts.begin(), below(texts.size()))).key());
    }
    if (turn < 60 && below(30) == 0) {
      scheduler.forget_cache();
      checker = {};
      results.clear();
    }
    if (scheduler.is_idle()) continue;
    while (const auto pass = scheduler.next_pass(stages)) {
      ASSERT_LE(pass->group.cache_pages, std::max<int64_t>(pages, 4));
      results.push_back(checker.run(*pass));
    }
    ASSERT_FALSE(results.empty()) << "it is stuck";
    for (const lm::Update& update : scheduler.receive(results.front())) {
      lm::Ids& text = texts.at(update.sequence);
      ASSERT_EQ(update.token, PageChecker::token_after(text));
      text.push_back(update.token.value_or(0));
      if (update.finish != lm::Finish::not_yet) texts.erase(update.sequence);
    }
    results.pop_front();
  }
  EXPECT_TRUE(scheduler.is_idle());
}

TEST(SequenceScheduler, EverySequenceFindsItsOwnTokensInItsPagesAndEnds) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    check_random_history(seed);
  }
}

TEST(SequenceScheduler, KeepsAnEvenGroupInFlightForEachStage) {
  lm::SequenceScheduler scheduler({.sequences = 6, .pages = 20, .positions = 64});
  for (int i = 0; i < 9; ++i) scheduler.add({.prompt = {i}});
  const auto next_size = [&] {
    const auto pass = scheduler.next_pass(3);
    return pass ? std::ssize(pass->ids) : 0;
  };
  EXPECT_THAT((lm::Ids{next_size(), next_size(), next_size(), next_size()}),
              testing::ElementsAre(2, 2, 2, 0));
  scheduler.receive({1, 1});
  EXPECT_EQ(next_size(), 2);
}

/// Runs all to their ends. Returns how many tokens were computed, and the largest cache.
std::pair<int64_t, int64_t> cost_of(lm::SequenceScheduler& scheduler, int64_t stages) {
  int64_t tokens = 0;
  int64_t pages = 0;
  while (!scheduler.is_idle()) {
    while (const auto pass = scheduler.next_pass(stages)) {
      tokens += std::ssize(pass->ids);
      pages = std::max(pages, pass->group.cache_pages);
    }
    scheduler.receive(lm::Ids(8, 1));
  }
  return {tokens, pages};
}

TEST(SequenceScheduler, YoungerSequencesWaitBehindOneThatLacksPages) {
  lm::SequenceScheduler scheduler({.sequences = 3, .pages = 4, .positions = 128});
  for (const int64_t length : {33, 70, 10}) {
    scheduler.add({.prompt = lm::Ids(length, length), .max_tokens = 20});
  }
  EXPECT_EQ(cost_of(scheduler, 1).first, 33 + 70 + 10 + 3 * 19);
}

TEST(SequenceScheduler, OnlyASequenceThatRunsAloneExceedsTheBudget) {
  lm::SequenceScheduler scheduler({.sequences = 8, .pages = 3, .pages_alone = 6, .positions = 192});
  const auto largest_cache = [&](int64_t length) {
    for (int64_t i = 0; i < 8; ++i) scheduler.add({.prompt = lm::Ids(length, i), .max_tokens = 30});
    return cost_of(scheduler, 2).second;
  };
  EXPECT_EQ(largest_cache(20), 3);
  EXPECT_EQ(largest_cache(150), 6);
}

lm::ModelFolder roomy_model(const std::string& name) {
  lm::ModelFolder model = lm::ModelFolder::read(reference(name));
  if (model.config.family != "gpt2" && model.config.short_context() == 0)
    model.config.positions = 128;
  return model;
}

/// Prompts of many lengths with a common start. The first is greedy.
std::vector<lm::Request> crowd_for(const lm::ModelConfig& config) {
  std::vector<lm::Request> requests(5);
  for (int64_t i = 0; lm::Request & request : requests) {
    for (int64_t n = 0; n < std::min(28 + 9 * i, config.positions - 3 - i); ++n) {
      request.prompt.push_back((n < 34 ? 7 * n : n * i) % 97);
    }
    request.max_tokens = 9;
    request.sampling.temperature = i == 0 ? 0 : 1;
    request.sampling.seed = i++;
    request.sliding_context = config.positions;
  }
  // It grows past the length at which all its positions turn differently.
  if (config.short_context() > 0) requests[0].prompt.resize(config.short_context() - 4);
  return requests;
}

/// With a whole pass for each token, and no cache.
lm::Ids plain_greedy(const lm::ModelFolder& model, const lm::Request& request) {
  Chain chain(lm::make_model(model.config));
  chain.load(model.weights);
  chain.train(false);
  const NoGrad no_grad;
  lm::Ids ids = request.prompt;
  for (int64_t i = 0; i < request.max_tokens; ++i) {
    const Tensor seen = tensor(ids).slice(0, -request.sliding_context).unsqueeze(0);
    ids.push_back(argmax(chain.forward(seen).tensor()[0][-1]).item<int64_t>());
  }
  return {ids.end() - request.max_tokens, ids.end()};
}

class GeneratorOf : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(Tiny, GeneratorOf,
                         testing::Values("gpt2", "llama", "families/gemma3_text",
                                         "families/gpt_neox", "families/phi3",
                                         "families/qwen3_5_text", "families/qwen3_moe"),
                         [](const auto& test) {
                           return test.param.substr(test.param.find('/') + 1);
                         });

TEST_P(GeneratorOf, DrawsTheSameAloneAsInASplitCrowdWithLittleCache) {
  const lm::ModelFolder model = roomy_model(GetParam());
  const PipeOptions options = lm::for_generating({.weights = model.weights}, model.config);
  const std::vector<lm::Request> requests = crowd_for(model.config);
  Cluster one({.stages = 1, .in_process = true, .threads = 1});
  Pipe whole(one, lm::model_spec(model.config), options);
  std::vector<lm::Ids> alone;
  alone.reserve(requests.size());
  for (const lm::Request& request : requests) {
    alone.push_back(lm::Generator(whole, model.config).generate({request}).front());
  }
  EXPECT_EQ(alone[0], plain_greedy(model, requests[0]));

  Cluster three({.stages = 3, .in_process = true, .threads = 1});
  Pipe split(three, lm::model_spec(model.config), options);
  EXPECT_EQ(lm::Generator(split, model.config).generate(requests), alone);
  // At most five pages, where the crowd needs a dozen.
  const lm::ModelConfig& config = model.config;
  int64_t bytes = 1 << 10;
  const auto holds_a_text = [&] {
    try {
      const int64_t context = lm::Generator(split, config, {.cache_bytes = bytes}).context();
      return context >= std::min<int64_t>(config.positions, 96);
    } catch (const InputError&) {
      return false;
    }
  };
  while (!holds_a_text()) bytes += bytes / 2;
  EXPECT_EQ(lm::Generator(split, config, {4, bytes}).generate(requests), alone);
}

TEST(DeviceGenerator, DrawsTheGreedyTokensOfTheCpu) {
  Cluster cluster({.stages = 2, .in_process = true});
  for (const char* family : {"gpt2", "qwen2", "families/qwen3_5_text"}) {
    const lm::ModelFolder model = lm::ModelFolder::read(reference(family));
    lm::Request request{.prompt = {5, 7, 9}, .max_tokens = 3, .sliding_context = 20};
    request.sampling.temperature = 0;
    const lm::Ids expected = plain_greedy(model, request);
    for (const Precision precision : {Precision::fp32, Precision::bf16}) {
      Pipe pipe(cluster, lm::model_spec(model.config),
                {.weights = model.weights, .devices = {test_device()}, .precision = precision});
      const lm::Ids drawn = lm::Generator(pipe, model.config).generate({request, request}).back();
      if (precision == Precision::fp32) {
        EXPECT_EQ(drawn, expected) << family;
        continue;
      }
      // In bf16 a close second may win.
      const Tensor logits = pipe.predict(tensor(request.prompt, {1, -1})).tensor()[0][-1];
      EXPECT_NEAR(logits[drawn.at(0)].item(), max(logits).item(), 0.1) << family;
    }
  }
}

class RunningGenerator : public testing::Test {
 protected:
  /// Runs `disturb` when the first text has a few tokens.
  std::vector<lm::Ids> disturbed(const std::function<void()>& disturb) {
    std::map<uint64_t, size_t> positions;
    for (size_t i = 0; i < requests.size(); ++i) positions[generator.add(requests[i])] = i;
    std::vector<lm::Ids> texts(requests.size());
    for (bool is_due = true; !generator.is_idle();) {
      for (const lm::Update& update : generator.step()) {
        texts[positions.at(update.sequence)].push_back(update.token.value_or(-1));
      }
      if (texts[0].size() == 3 && std::exchange(is_due, false)) disturb();
    }
    return texts;
  }

  lm::ModelFolder model = roomy_model("qwen2");
  std::vector<lm::Request> requests = crowd_for(model.config);
  Cluster cluster{{.stages = 2}};
  Pipe pipe{cluster, lm::model_spec(model.config),
            lm::for_generating({.weights = model.weights}, model.config)};
  lm::Generator generator{pipe, model.config};
};

TEST_F(RunningGenerator, GoesOnUnchangedWhenANodeIsKilled) {
  const std::vector<lm::Ids> expected = generator.generate(requests);
  for (const int stage : {0, 1}) {
    const Cluster::Worker victim = pipe.workers().at(stage);
    const pid_t process = std::stoi(victim.name.substr(victim.name.find("process ") + 8));
    EXPECT_EQ(disturbed([&] { ::kill(process, SIGKILL); }), expected);
    EXPECT_NE(pipe.workers().at(stage).node, victim.node);
  }
}

TEST_F(RunningGenerator, ReusesAConversationsPrefixUntilTheWeightsChange) {
  lm::Request request = requests.back();
  const auto reused = [&] {
    generator.add(request);
    std::vector<lm::Update> updates;
    while (!generator.is_idle()) updates = generator.step();
    request.prompt.insert(request.prompt.end(), {updates.at(0).token.value_or(0), 1, 2});
    return updates.at(0).reused;
  };
  request.max_tokens = 1;
  EXPECT_EQ(reused(), 0);
  EXPECT_EQ(reused(), 64);
  pipe.load(model.weights);
  EXPECT_EQ(reused(), 0);
}

TEST_F(RunningGenerator, EndsATextAtTheLastPositionAndRefusesWhatDoesNotFit) {
  lm::Request request{.prompt = lm::Ids(126, 3)};
  EXPECT_EQ(generator.generate({request}).front().size(), 3);
  request.max_tokens = 0;
  EXPECT_THAT(generator.generate({request}).front(), testing::IsEmpty());
  EXPECT_ERROR(generator.add({.prompt = lm::Ids(129, 3)}), InputError, "takes at most 128");
  EXPECT_ERROR(generator.add({.prompt = {-1}}), InputError, "outside the model's vocabulary");
  EXPECT_ERROR(generator.add({}), InputError, "empty");
  EXPECT_ERROR(lm::Generator(pipe, model.config, {.cache_bytes = 100}), InputError, "too small");
}

TEST(Grpo, LearnsTheSameWhenAGeneratorIsKilled) {
  const TempDir folder;
  const auto learned = [&](const std::string& out, bool kills) {
    Process run(troupe_program().parent_path() / "grpo",
                words("--steps 5 --answers 24 --lr 0.05",
                      {"--model", reference("qwen2"), "--out", folder / out}));
    const auto says = [&](const char* text) { return run.out().find(text) != std::string::npos; };
    const char* start = "worker1 is up, as process ";
    if (kills && eventually([&] { return says("step 2:") && says(start); })) {
      ::kill(std::stoi(run.out().substr(run.out().find(start) + std::strlen(start))), SIGKILL);
    }
    EXPECT_EQ(run.wait(), 0) << run.err();
    EXPECT_EQ(run.err().find("restarting the actor 'generator-") != std::string::npos, kills);
    return lm::ModelFolder::read(folder / out)
        .weights.at("model.layers.0.mlp.up_proj.lora_B.weight")
        .read();
  };
  const Tensor calm = learned("calm", false);
  EXPECT_GT(max(abs(calm)).item(), 0);
  EXPECT_TRUE(same_bits(learned("disturbed", true), calm));
}

}  // namespace
}  // namespace troupe::test
