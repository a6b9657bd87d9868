// The Llama family and LoRA, against what `transformers` and PEFT gave for tiny models.

#include <gmock/gmock.h>

#include "cli.hpp"
#include "support/expect.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

class Families : public testing::TestWithParam<std::string> {
 protected:
  Families() {
    std::filesystem::copy(model / "adapter", adapter);
    patch_json(adapter / "adapter_config.json", {{"base_model_name_or_path", model}});
  }

  double loss_of(const std::filesystem::path& which) const {
    return troupe_json(words("eval --stages 2 --seq 37 --json", {"--model", which, "--data", text}))
        .at("loss");
  }

  /// Returns each step's metrics.
  std::vector<nlohmann::json> train(const std::filesystem::path& from,
                                    const std::filesystem::path& data, const std::string& flags) {
    std::filesystem::remove(folder / "metrics");
    troupe_json(words(
        "train --stages 2 --steps 5 --batch 3 --microbatches 2 --lr 3e-3 --min-lr 3e-3 --warmup 0 "
        "--no-shuffle --overwrite " +
            flags,
        {"--model", from, "--data", data, "--out", out, "--metrics", folder / "metrics"}));
    return read_json_lines(folder / "metrics");
  }

  void expect_steps(const std::vector<nlohmann::json>& steps, const char* key) const {
    ASSERT_EQ(steps.size(), expected.at(key).size());
    for (size_t i = 0; const nlohmann::json& step : expected.at(key)) {
      const double norm = step.at("grad_norm");
      EXPECT_NEAR(steps[i].at("loss"), step.at("loss"), 2e-5) << key << i;
      EXPECT_NEAR(steps[i++].at("grad_norm"), norm, 1e-4 * norm) << key;
    }
  }

  TempDir folder;
  std::filesystem::path model = reference(GetParam());
  std::filesystem::path text = reference("text/sample.txt");
  std::filesystem::path adapter = folder / "adapter";
  std::filesystem::path out = folder / "out";
  nlohmann::json expected = read_json(model / "expected.json");
};

INSTANTIATE_TEST_SUITE_P(Tiny, Families, testing::Values("llama", "qwen2"),
                         [](const auto& test) { return test.param; });

TEST_P(Families, LossIsThatOfTransformers) {
  EXPECT_NEAR(loss_of(model), expected.at("loss"), 1e-5);
}

TEST_P(Families, GreedyTokensAreThoseOfTransformers) {
  const auto generate = [&](const std::string& flags, const std::string& prompt) {
    return troupe_json(words("generate --stages 2 --temperature 0 --json " + flags,
                             {"--model", model, "--prompt", prompt}))
        .at("ids");
  };
  EXPECT_EQ(generate("--max-tokens 30", "The ferry left"), expected.at("greedy"));
  EXPECT_EQ(generate("--max-tokens 10 --chat", "When does the ferry leave?"),
            expected.at("answer"));
}

TEST_P(Families, StepsOnTextAndOnConversationsMatchPyTorch) {
  expect_steps(train(model, text, "--seq 37"), "text_steps");
  expect_steps(train(model, reference("text/chats.jsonl"), ""), "chat_steps");
}

TEST_P(Families, SavedModelIsTheSameModelWithItsTokenizer) {
  train(model, text, "--seq 37 --lr 0 --min-lr 0");
  EXPECT_EQ(loss_of(out), loss_of(model));
  const lm::ModelFolder original = lm::ModelFolder::read(model);
  EXPECT_TRUE(original.companions.contains("tokenizer.json"));
  for (const auto& [name, file] : original.companions) {
    EXPECT_EQ(read_file(out / name), read_file(model / name));
  }
}

TEST_P(Families, SplittingChangesNoBit) {
  const auto weights_under = [&](const std::string& layout) {
    train(model, text, "--seq 16 --dropout 0.1 " + layout);
    return read_file(out / "model.safetensors");
  };
  EXPECT_TRUE(weights_under("--stages 1") ==
              weights_under("--stages 3 --schedule zb-h1 --recompute always"));
}

TEST_P(Families, GraphsChangeNoBit) {
  const auto weights_with = [&](const std::string& flags) {
    train(model, reference("text/chats.jsonl"), "--dropout 0.1 " + flags);
    return read_file(out / "model.safetensors");
  };
  EXPECT_TRUE(weights_with("") == weights_with("--graphs"));
}

TEST_P(Families, Bf16StaysCloseToFp32) {
  const auto steps = train(adapter, text, "--seq 37 --precision bf16");
  for (size_t i = 0; const nlohmann::json& step : expected.at("adapter_steps")) {
    const double gap = steps.at(i++).at("loss").get<double>() - step.at("loss").get<double>();
    EXPECT_THAT(std::abs(gap), testing::AllOf(testing::Gt(0), testing::Lt(0.05)));
  }
}

TEST_P(Families, AdapterOfPeftEvaluatesMergesAndTrainsAsItDoesThere) {
  EXPECT_NEAR(loss_of(adapter), expected.at("adapter_loss"), 1e-5);
  troupe_json({"merge", "--model", adapter, "--out", out});
  EXPECT_NEAR(loss_of(out), expected.at("adapter_loss"), 1e-5);

  expect_steps(train(adapter, text, "--seq 37"), "adapter_steps");
  EXPECT_FALSE(exists(out / "model.safetensors"));
  const Weights saved = read_safetensors(out / "adapter_model.safetensors");
  const Weights theirs = read_safetensors(adapter / "adapter_model.safetensors");
  EXPECT_EQ(saved.size(), theirs.size());
  for (const auto& [name, tensor] : theirs) EXPECT_NO_THROW(find_weight(saved, name, tensor.shape));
}

TEST_P(Families, AdapterBesideWholeWeightsAppliesToThose) {
  std::filesystem::copy(model, adapter);
  patch_json(adapter / "adapter_config.json", {{"base_model_name_or_path", "org/elsewhere"}});
  EXPECT_NEAR(loss_of(adapter), expected.at("adapter_loss"), 1e-5);
}

TEST_P(Families, TrainedWeightsWithoutTheirTokenizerReadNoText) {
  const std::filesystem::path wide = folder / "wide";
  std::filesystem::create_directory(wide);
  std::filesystem::copy(model / "config.json", wide);
  patch_json(wide / "config.json", {{"vocab_size", 2000}});
  const std::filesystem::path ids = reference_gpt2() / "tokens.bin";
  troupe_json(
      words("train --steps 1 --batch 1 --seq 8", {"--model", wide, "--data", ids, "--out", out}));
  for (const Words& command : {Words{"eval", "--data", text},
                               {"train", "--data", text},
                               {"tokenize", "--data", text},
                               {"generate"}}) {
    Words all = command;
    all.insert(all.end(), {"--model", out});
    expect_one_line(all, 2, "no tokenizer.json");
  }
  troupe_json(words("train --steps 1 --batch 1 --seq 8 --byte-tokens",
                    {"--model", out, "--data", text, "--out", folder / "bytes"}));
  EXPECT_EQ(run_troupe({"generate", "--model", folder / "bytes"}).status, 0) << "it remembers";
}

TEST_P(Families, NewAdapterStartsAsItsBaseAndLearns) {
  const auto steps = train(model, text, "--seq 37 --lora-rank 2 --lora-targets q_proj,up_proj");
  EXPECT_NEAR(steps.at(0).at("loss"), expected.at("text_steps").at(0).at("loss"), 1e-5);
  EXPECT_EQ(read_safetensors(out / "adapter_model.safetensors").size(), 2 * 2 * 2);
  EXPECT_EQ(lm::ModelFolder::read(out).text_format().stops(), lm::TextFormat::read(model).stops());
  EXPECT_LT(loss_of(out), expected.at("loss").get<double>() - 0.01);
}

TEST_P(Families, RepeatedTargetsAddUp) {
  train(model, text, "--seq 16 --lora-rank 2 --lora-targets q_proj --lora-targets up_proj");
  EXPECT_EQ(read_safetensors(out / "adapter_model.safetensors").size(), 2 * 2 * 2);
}

TEST_P(Families, NewAdapterTakesTheDropout) {
  train(model, text, "--seq 16 --lora-rank 2 --dropout 0.25");
  EXPECT_EQ(read_json(out / "adapter_config.json").at("lora_dropout"), 0.25);
}

TEST_P(Families, AdapterThatCannotBeHonouredIsRefusedByName) {
  expect_one_line({"train", "--model", model, "--lora-rank", "2", "--lora-targets", "c_attn"}, 2,
                  "LoRA cannot adapt 'c_attn'");
  expect_one_line({"train", "--model", adapter, "--lora-rank", "9"}, 2, "keeps its settings");
  expect_one_line({"merge", "--model", model, "--out", out}, 2, "is no adapter");
  expect_one_line({"merge", "--model", adapter, "--out", adapter, "--overwrite"}, 2,
                  "holds the adapter, which must stay");

  const Words merge{"merge", "--model", adapter, "--out", out, "--overwrite"};
  std::filesystem::copy(model, out);
  patch_json(adapter / "adapter_config.json", {{"base_model_name_or_path", out}});
  expect_one_line(merge, 2, "holds the adapter's base");
  patch_json(adapter / "adapter_config.json", {{"r", 7}});
  expect_one_line(merge, 2, "do not fit");
  patch_json(adapter / "adapter_config.json", {{"use_dora", true}});
  expect_one_line(merge, 2, "use_dora");
}

TEST(Lora, MergedGpt2ComputesWhatItsAdapterDoes) {
  const TempDir folder;
  const auto run = [](const std::string& line, const std::filesystem::path& model,
                      const Words& more = {}) {
    Words arguments = words(line, more);
    arguments.insert(arguments.end(), {"--model", model, "--data", reference("gpt2/tokens.bin")});
    return troupe_json(arguments);
  };
  run("train --steps 5 --batch 4 --lr 1e-2 --lora-rank 3", reference_gpt2(),
      {"--out", folder / "a"});
  troupe_json({"merge", "--model", folder / "a", "--out", folder / "b"});
  const double adapted = run("eval --json", folder / "a").at("loss");
  EXPECT_NEAR(run("eval --json", folder / "b").at("loss"), adapted, 1e-5);
  EXPECT_GT(run("eval --json", reference_gpt2()).at("loss"), adapted + 0.01);
}

TEST_P(Families, LongerSequencesWeighOnAttentionAloneAndLabelsOnTheHead) {
  const lm::ModelConfig config = lm::ModelFolder::read(model).config;
  const std::vector<Cost> usual = lm::training_costs(config, {1024, 512, 1024 * 128});
  const std::vector<Cost> longer = lm::training_costs(config, {1024, 512, 1024 * 1024});
  const std::vector<Cost> labelled = lm::training_costs(config, {1024, 1024, 1024 * 128});
  const Model layers = lm::make_model(config);
  for (size_t i = 0; i < usual.size(); ++i) {
    const std::string& name = layers.layers[i].name;
    EXPECT_EQ(longer[i].forward > usual[i].forward, name.starts_with("attention")) << name;
    EXPECT_EQ(labelled[i].forward > usual[i].forward, name == "head") << name;
    EXPECT_EQ(longer[i].update, usual[i].update);
  }
}

TEST_P(Families, FrozenWeightsCostNoGradient) {
  lm::ModelConfig config = lm::ModelFolder::read(model).config;
  EXPECT_GT(lm::training_costs(config, {64, 64, 4096}).back().weight_gradient, 0);
  config.lora = {.rank = 1, .alpha = 1};
  EXPECT_EQ(lm::training_costs(config, {64, 64, 4096}).back().weight_gradient, 0);
}

}  // namespace
}  // namespace troupe::test
