// What `troupe train` computes.

#include <gmock/gmock.h>

#include "cli.hpp"
#include "support/expect.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/lm/tokens.hpp"
#include "troupe/pipeline/chain.hpp"
#include "troupe/pipeline/pipe.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;

class Train : public testing::Test {
 protected:
  /// Trains on the reference's tokens, and returns the bytes of the saved weights.
  std::string train(const std::string& flags,
                    const std::filesystem::path& model = reference_gpt2()) {
    std::filesystem::remove(metrics);
    outcome =
        run_troupe(words("train --batch 7 --microbatches 3 --seq 19 --overwrite " + flags,
                         {"--model", model, "--data", tokens, "--out", out, "--metrics", metrics}));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return read_file(out / "model.safetensors");
  }

  TempDir folder;
  std::filesystem::path tokens = reference_gpt2() / "tokens.bin";
  std::filesystem::path out = folder / "a modèle";
  std::filesystem::path metrics = folder / "metrics.jsonl";
  Outcome outcome;
};

TEST_F(Train, TenStepsMatchPyTorch) {
  train(
      "--stages 2 --steps 10 --no-shuffle --lr 3e-3 --min-lr 1e-4 --warmup 3 --clip 0.9 "
      "--beta2 0.99 --weight-decay 0.1");
  const auto steps = read_json_lines(metrics);
  const auto expected = read_json_lines(reference_gpt2() / "steps.jsonl");
  ASSERT_EQ(steps.size(), 10);
  for (size_t i = 0; i < steps.size(); ++i) {
    EXPECT_EQ(steps[i].at("step"), i + 1);
    EXPECT_NEAR(steps[i].at("loss"), expected[i].at("loss"), 1e-5);
    EXPECT_NEAR(steps[i].at("grad_norm").get<double>() / expected[i].at("grad_norm").get<double>(),
                1, 1e-4);
    EXPECT_NEAR(steps[i].at("lr"), expected[i].at("lr"), 1e-15);
    EXPECT_NEAR(steps[i].at("tokens_per_s").get<double>() * steps[i].at("step_s").get<double>(),
                7 * 19, 1e-6);
  }

  const Weights saved = lm::ModelFolder::read(out).weights;
  const Weights trained = read_safetensors(reference_gpt2() / "trained.safetensors");
  EXPECT_EQ(saved.size(), trained.size());
  for (const auto& [name, tensor] : trained) {
    // The keys' bias has no effect, so its gradient is rounding error, which AdamW scales up.
    const auto comparable = [&](const Tensor& x) {
      return name.ends_with("c_attn.bias") ? x.view({3, -1}).slice(0, 0, 3, 2) : x;
    };
    EXPECT_TRUE(close(comparable(saved.at(name).read()), comparable(tensor.read()), 0, 1e-5))
        << name;
  }
  EXPECT_EQ(read_file(out / "generation_config.json"),
            read_file(reference_gpt2() / "generation_config.json"));
}

TEST_F(Train, EveryLayoutOfProcessesGivesTheSameBits) {
  const TempDir untrained;
  write_file(untrained / "config.json", read_file(reference_gpt2() / "config.json"));
  const auto with = [&](const std::string& layout) {
    return train("--steps 4 --dropout 0.1 " + layout, untrained.path());
  };
  const std::string expected = with("--stages 1");
  EXPECT_NE(with("--stages 1 --seed 1"), expected);
  EXPECT_NE(with("--stages 1 --dropout 0"), expected);

  const std::array nodes{start_troupe({"node"}), start_troupe({"node"}),
                         start_troupe(words("node --transport tcp"))};
  std::string addresses;
  for (int stages = 1; const Process& node : nodes) {
    addresses += (addresses.empty() ? "" : ",") + to_string(node.address());
    for (const char* schedule : {"gpipe", "1f1b"}) {
      EXPECT_TRUE(with(fmt::format("--schedule {} --stages {}", schedule, stages)) == expected)
          << outcome.err;
      EXPECT_TRUE(with(fmt::format("--schedule {} --nodes {}", schedule, addresses)) == expected)
          << outcome.err;
    }
    ++stages;
  }
  EXPECT_TRUE(with("--stages 4 --schedule zb-v --recompute always") == expected);
  EXPECT_TRUE(with("--stages 2 --balance 7,1") == expected);
  EXPECT_TRUE(with("--stages 2 --balance time") == expected);
}

TEST(Gpt2, EveryScheduleStageCountAndRecomputeModeGivesTheSameBits) {
  const lm::ModelConfig config{.vocabulary = 31,
                               .positions = 9,
                               .width = 12,
                               .inner_width = 256,
                               .layers = 3,
                               .heads = 2,
                               .embedding_dropout = 0.1,
                               .attention_dropout = 0.1,
                               .residual_dropout = 0.1};
  const Tensor ids = randint(0, 31, {5, 10});
  Weights expected;
  for (int stages = 1; stages <= 4; ++stages) {
    Cluster cluster({.stages = stages});
    for (const auto& [name, schedule] : schedules::all()) {
      for (const Recompute mode : {Recompute::never, Recompute::except_last, Recompute::always}) {
        Pipe pipe(cluster, lm::model_spec(config),
                  {.microbatches = 3, .clip = 0.5, .schedule = schedule, .recompute = mode});
        for (int step = 0; step < 2; ++step) pipe.train_step(ids.slice(1, 0, -1), ids.slice(1, 1));
        for (const auto& [key, lazy] : pipe.weights()) {
          const Tensor weight = lazy.read();
          ASSERT_TRUE(same_bits(
              weight, expected.try_emplace(key, LazyTensor::of(weight)).first->second.read()))
              << key << " under " << name << " on " << stages;
        }
      }
    }
  }
}

TEST_F(Train, ValidationLossIsThatOfTheSavedModelOnAllTheHeldOutEnd) {
  train("--stages 2 --epochs 1 --val-fraction 0.25 --eval-every 3");
  std::vector<int> evaluated;
  const auto lines = read_json_lines(metrics);
  for (const nlohmann::json& line : lines) {
    if (line.contains("val_loss")) evaluated.push_back(line.at("step"));
  }
  EXPECT_THAT(evaluated, testing::ElementsAre(3, 6, 8))
      << "998 tokens make 52 samples, in 8 batches";

  const lm::ModelFolder saved = lm::ModelFolder::read(out);
  Chain model(lm::make_model(saved.config));
  model.load(saved.weights);
  const Tensor held_out = lm::Tokens::open(tokens, 101).read(998, 17 * 19 + 1);
  const Tensor logits = model.forward(held_out.slice(0, 0, -1).view({17, 19})).tensor();
  EXPECT_NEAR(lines.back().at("val_loss"),
              cross_entropy(logits, held_out.slice(0, 1).view({17, 19})).item(), 1e-5);
}

TEST_F(Train, TimeLimitEndsTheRunWithASavedModel) {
  EXPECT_FALSE(train("--stages 1 --max-time 0.01s").empty());
}

TEST_F(Train, BuiltInModelLearnsTheEmbeddedTextAndWritesASample) {
  outcome = run_troupe(
      words("train --stages 2 --steps 12 --batch 4 --seq 16 --sample 20", {"--metrics", metrics}));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const auto steps = read_json_lines(metrics);
  EXPECT_LT(steps.back().at("loss").get<double>(), steps.front().at("loss").get<double>() - 0.5);
  EXPECT_EQ(outcome.out.size(), 21);
  EXPECT_THAT(outcome.err, HasSubstr("nothing will be saved"));
  EXPECT_THAT(outcome.err, ContainsRegex("\nstep 12/12  loss [0-9.]+  [0-9]+ tokens/s  0s left\n"));
  EXPECT_EQ(outcome.err.find_first_of("\r\x1b"), std::string::npos) << "this is no terminal";
}

TEST(PlanCommand, DrawsTheCutsAndTheTimeline) {
  const Outcome outcome = run_troupe(words("plan --schedule zb-v --balance 2,3,3,2 --seq 8"));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("MiB  embedding .. attention 0, mlp 3 .. head\n"));
  EXPECT_THAT(outcome.out, ContainsRegex("\nstage 1  [.FIWU0-9_]{88}\n"));
}

}  // namespace
}  // namespace troupe::test
