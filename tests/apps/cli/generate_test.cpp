#include <cmath>

#include <gmock/gmock.h>

#include "cli.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/lm/sample.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

TEST(Sampling, DrawsFollowTemperatureTopKAndTopP) {
  const auto shares = [](const lm::SampleOptions& options) {
    constexpr int draws = 4000;
    const UseRandomKey key(1);
    const Tensor logits = log(tensor({0.1, 0.4, 0.2, 0.3}));
    std::vector<double> counts(4);
    for (int i = 0; i < draws; ++i) counts.at(lm::draw_token(logits, options)) += 1.0 / draws;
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
  EXPECT_ERROR(lm::draw_token(tensor({1.0, std::nan("")}), {}), Error, "not finite");
}

TEST(Sampling, CacheChangesNoTokenEvenPastTheContext) {
  Cluster cluster({.stages = 2, .in_process = true});
  for (const char* family : {"gpt2", "llama", "qwen2"}) {
    const lm::ModelFolder model = lm::ModelFolder::read(reference(family));
    Pipe pipe(cluster, lm::model_spec(model.config), {.weights = model.weights});
    lm::SampleOptions options{.tokens = 30, .context = 23};
    const lm::Ids plain = lm::sample(pipe, {5, 7, 9}, options);
    options.cache = true;
    EXPECT_EQ(lm::sample(pipe, {5, 7, 9}, options), plain) << family;
    options.seed = 1;
    EXPECT_NE(lm::sample(pipe, {5, 7, 9}, options), plain) << family;

    pipe.predict({zeros({1, 2}, DType::i64), 0});
    EXPECT_ERROR(pipe.predict({zeros({1, 1}, DType::i64), 3}), StageError, "holds 2 positions");
  }
}

TEST(DeviceModels, CachedLogitsAreThoseOfTheCpuInBothPrecisions) {
  Cluster cluster({.stages = 2, .in_process = true});
  const Tensor ids = tensor<int64_t>({5, 7, 9, 11}, {1, -1});
  for (const char* family : {"gpt2", "llama", "qwen2"}) {
    const lm::ModelFolder model = lm::ModelFolder::read(reference(family));
    const ModelSpec spec = lm::model_spec(model.config);
    const Tensor expected = Pipe(cluster, spec, {.weights = model.weights}).predict(ids).tensor();
    for (const Precision precision : {Precision::fp32, Precision::bf16}) {
      Pipe pipe(cluster, spec,
                {.weights = model.weights, .devices = {test_device()}, .precision = precision});
      pipe.predict({ids.slice(1, 0, 3), 0});
      EXPECT_TRUE(close(pipe.predict({ids.slice(1, 3), 3})[0].tensor(), expected.slice(1, 3), 0,
                        precision == Precision::fp32 ? 1e-4 : 0.1))
          << family;
    }
  }
}

TEST(GenerateCommand, TunedModelGivesItsAnswerAndStops) {
  const TempDir out;
  troupe_json(words("train --stages 1 --steps 150 --batch 3 --lr 2e-2",
                    {"--model", reference("qwen2"), "--data", reference("text/chats.jsonl"),
                     "--out", out.path()}));
  Words ask = words("generate --stages 2 --chat --temperature 0",
                    {"--model", out.path(), "--prompt", "Who marked the chart?"});
  EXPECT_EQ(run_troupe(ask).out, "The keeper did, in pencil.\n");
  ask.emplace_back("--json");
  const nlohmann::json answer = troupe_json(ask);
  EXPECT_EQ(answer.at("text"), "The keeper did, in pencil.");
  EXPECT_EQ(answer.at("ids").back(), lm::TextFormat::read(out.path()).eos.value());
}

TEST(GenerateCommand, PromptThatTheModelCannotTakeIsRefused) {
  const auto refused = [](const std::string& prompt, const char* flag, const std::string& cause) {
    expect_one_line({"generate", "--model", reference_gpt2(), "--prompt", prompt, flag}, 2, cause);
  };
  refused(std::string(24, 'A'), "--json", "has 24 tokens, and the model takes at most 23");
  refused("z", "--json", "the id 122, which is outside the model's vocabulary of 101");
  refused("A", "--chat", "outside the model's vocabulary of 101");
}

class Generating : public testing::Test {
 protected:
  Generating() { std::filesystem::copy(reference("qwen2"), model.path()); }

  nlohmann::json ids_with(const nlohmann::json& settings, const std::string& flags = "") const {
    write_file(model / "generation_config.json", settings.dump());
    return troupe_json(words("generate --json --prompt The " + flags, {"--model", model.path()}))
        .at("ids");
  }

  /// `input` is in the notation of printf(1).
  Outcome piped(const std::string& input, const std::string& flags = "") const {
    Process shell("/bin/sh", {"-c", R"(printf "$1" | "$2" generate --max-tokens 8 --model "$3" $4)",
                              "sh", input, troupe_program(), model.path(), flags});
    return {shell.wait(), shell.out(), shell.err()};
  }

  TempDir model;
};

TEST_F(Generating, SaysThatItsLimitAndNotTheModelHasEndedTheText) {
  const Outcome outcome =
      run_troupe(words("generate --json --prompt The --max-tokens 2", {"--model", model.path()}));
  EXPECT_THAT(outcome.err, testing::HasSubstr("--max-tokens"));
  EXPECT_EQ(nlohmann::json::parse(outcome.out).at("finish_reason"), "length");
}

TEST_F(Generating, TakesThePromptFromAPipe) {
  const Outcome given = piped("", "--temperature 0 --prompt ferry");
  EXPECT_NE(piped("", "--temperature 0").out, given.out);
  for (const char* input : {"ferry", R"(ferry\n)", R"(\357\273\277ferry\r\n)"}) {
    EXPECT_EQ(piped(input, "--temperature 0").out, given.out) << input;
  }
  EXPECT_THAT(piped(R"(\377)").err, testing::HasSubstr("standard input, line 1"));
}

TEST_F(Generating, FollowsTheModelsSettingsUnlessAFlagSaysOtherwise) {
  const nlohmann::json none = nlohmann::json::object();
  const nlohmann::json greedy = ids_with(none, "--temperature 0 --max-tokens 12");
  EXPECT_EQ(ids_with({{"do_sample", false}, {"max_new_tokens", 12}}), greedy);
  EXPECT_EQ(ids_with({{"do_sample", true}, {"top_k", 1}, {"max_new_tokens", 12}}), greedy);
  EXPECT_EQ(ids_with({{"do_sample", true}, {"temperature", 3}, {"top_p", 0.5}}),
            ids_with(none, "--temperature 3 --top-p 0.5 --top-k 50"));
  EXPECT_EQ(
      ids_with({{"do_sample", true}, {"max_new_tokens", 5}}, "--temperature 0 --max-tokens 12"),
      greedy);
  const std::vector<int64_t> fresh =
      ids_with({{"do_sample", false}, {"repetition_penalty", 1000}}, "--max-tokens 30");
  EXPECT_EQ(std::set(fresh.begin(), fresh.end()).size(), fresh.size());

  write_file(model / "generation_config.json", R"({"num_beams": 4})");
  EXPECT_THAT(piped("").err, testing::HasSubstr("num_beams"));
  write_file(model / "generation_config.json", R"({"temperature": "warm"})");
  expect_one_line({"generate", "--model", model.path()}, 2, "temperature");
}

}  // namespace
}  // namespace troupe::test
