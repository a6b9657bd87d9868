// Each adapter in tests/reference/adapters, against what PEFT gave for it.

#include "cli.hpp"
#include "support/expect.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/pipeline/chain.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

class PeftAdapter : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    std::filesystem::copy(reference("adapters/" + GetParam()), adapter);
    const std::string family = read_json(settings).at("base_model_name_or_path");
    std::string json = read_file(settings);  // As text, which keeps the patterns in their order.
    json.insert(json.find('"' + family + '"') + 1, reference("families").string() + "/");
    write_file(settings, json);
  }

  double loss_of(const std::filesystem::path& which) const {
    return troupe_json(words("eval --stages 1 --seq 16 --json", {"--model", which, "--data", text}))
        .at("loss");
  }

  TempDir folder;
  std::filesystem::path adapter = folder / "adapter";
  std::filesystem::path settings = adapter / "adapter_config.json";
  std::filesystem::path text = reference("text/sample.txt");
  nlohmann::json expected = read_json(reference("adapters/" + GetParam() + "/expected.json"));
};

INSTANTIATE_TEST_SUITE_P(Tiny, PeftAdapter,
                         testing::Values("paths", "patterns", "tables", "untied", "tied", "grown",
                                         "grown_frozen", "experts", "experts_singly",
                                         "linear_attention", "with_vision"),
                         [](const auto& test) { return test.param; });

TEST_P(PeftAdapter, TrainsAsInPeft) {
  troupe_json(
      words("train --seq 37 --batch 3 --microbatches 3 --lr 3e-3 --min-lr 3e-3 --warmup 0 "
            "--no-shuffle --steps 3 --stages 2",
            {"--model", adapter, "--data", text, "--metrics", folder / "metrics"}));
  const std::vector<nlohmann::json> steps = read_json_lines(folder / "metrics");
  ASSERT_EQ(steps.size(), 3);
  for (size_t i = 0; const nlohmann::json& theirs : expected.at("steps")) {
    const double norm = theirs.at("grad_norm");
    EXPECT_NEAR(steps[i].at("loss"), theirs.at("loss"), 2e-5) << i;
    EXPECT_NEAR(steps[i++].at("grad_norm"), norm, 1e-4 * norm);
  }
}

TEST_P(PeftAdapter, ComputesTheSameWhenSavedAgainOrMerged) {
  const lm::ModelFolder model = lm::ModelFolder::read(adapter);
  model.write(folder / "again", model.weights);
  EXPECT_NEAR(loss_of(folder / "again"), expected.at("short_loss"), 1e-5);
  if (GetParam() == "with_vision") {
    EXPECT_EQ(read_safetensors(folder / "again/adapter_model.safetensors").size(),
              read_safetensors(adapter / "adapter_model.safetensors").size());
    EXPECT_ERROR(model.merged(), InputError, "outside the language model");
    return;
  }
  const lm::ModelFolder merged = model.merged();
  merged.write(folder / "merged", merged.weights);
  EXPECT_NEAR(loss_of(folder / "merged"), expected.at("short_loss"), 1e-5);
}

TEST(NewAdapter, TrainsRowsInTheTablesThatItLeavesFrozenUnderTheNamesOfItsBase) {
  const TempDir folder;
  lm::ModelFolder model = lm::ModelFolder::read(reference("families/llava"));
  model.add_adapter(
      {.rank = 1, .alpha = 1, .targets = {"model.language_model.layers.0.mlp.up_proj", "lm_head"}});
  model.train_rows({3});
  model.write(folder.path(), Chain(lm::make_model(model.config)).weights());
  EXPECT_EQ(read_json(folder / "adapter_config.json").at("trainable_token_indices").dump(),
            R"({"model.language_model.embed_tokens":[3]})");
  EXPECT_EQ(lm::ModelFolder::read(folder.path()).config.lora.embedding_tokens, lm::Ids{3});
}

TEST(PeftSettings, SavedModuleMayBeNamedByPartOfAWordAsInEarlierVersions) {
  const TempDir folder;
  std::filesystem::copy(reference("adapters/paths"), folder.path());
  patch_json(
      folder / "adapter_config.json",
      {{"base_model_name_or_path", reference("families/qwen3")}, {"modules_to_save", {"norm"}}});
  const lm::Lora lora = lm::ModelFolder::read(folder.path()).config.lora;
  EXPECT_TRUE(lora.trains("model.layers.0.input_layernorm.weight"));
  EXPECT_FALSE(lora.trains("model.layers.0.post_attention_layernorm.weight"));
}

TEST(PeftSettings, ThatDoNotFitTheTensorsAreRefused) {
  for (const auto& [changes, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"({"target_modules": "("})", "is not valid"},
           {R"({"target_modules": "q_proj"})", "LoRA cannot adapt"},
           {R"({"layers_to_transform": 1})", "has no tensor"},
           {R"({"rank_pattern": {"q_proj": 0}})", "is 0"},
           {R"({"modules_to_save": ["norm", "lm_head"]})", "covers 'lm_head.weight'"},
           {R"({"modules_to_save": null})", "no part of an adapter"}}) {
    const TempDir folder;
    const std::filesystem::path adapter = folder / "adapter";
    std::filesystem::copy(reference("adapters/paths"), adapter);
    nlohmann::json patch = nlohmann::json::parse(changes);
    patch["base_model_name_or_path"] = reference("families/qwen3");
    patch_json(adapter / "adapter_config.json", patch);
    EXPECT_ERROR(lm::ModelFolder::read(adapter), InputError, cause);
  }
  lm::ModelFolder base = lm::ModelFolder::read(reference("families/qwen3"));
  EXPECT_ERROR(base.add_adapter({.rank = 1, .saved_modules = {"nrom"}}), InputError,
               "no module 'nrom'");
  EXPECT_ERROR(base.add_adapter({.rank = 1, .targets = {"q_proj"}, .saved_modules = {"q_proj"}}),
               InputError, "leaves it none");
}

}  // namespace
}  // namespace troupe::test
