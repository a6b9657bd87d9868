// Each model in tests/reference/families, against what `transformers` gave for it.

#include <gmock/gmock.h>

#include "cli.hpp"
#include "support/expect.hpp"
#include "troupe/lm/common_blocks.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/pipeline/chain.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

class TinyFamily : public testing::TestWithParam<std::string> {
 protected:
  double loss_of(const std::filesystem::path& which) const {
    return troupe_json(words("eval --stages 1 --seq 16 --json", {"--model", which, "--data", text}))
        .at("loss");
  }

  void train(const std::string& flags) {
    troupe_json(
        words("train --seq 37 --batch 3 --microbatches 3 --lr 3e-3 --min-lr 3e-3 --warmup 0 "
              "--no-shuffle --overwrite " +
                  flags,
              {"--model", model, "--data", text, "--out", out, "--metrics", folder / "metrics"}));
  }

  TempDir folder;
  std::filesystem::path model = reference("families/" + GetParam());
  std::filesystem::path text = reference("text/sample.txt");
  std::filesystem::path out = folder / "out";
  nlohmann::json expected = read_json(model / "expected.json");
};

INSTANTIATE_TEST_SUITE_P(Tiny, TinyFamily,
                         testing::Values("gemma3_text", "gpt_neox", "gpt_neox-sequential",
                                         "mistral", "phi3", "qwen3", "qwen3_5_text", "qwen3_moe",
                                         "smollm3", "gemma3", "llava", "mistral3", "qwen3_5"),
                         [](const auto& test) {
                           std::string name = test.param;
                           std::ranges::replace(name, '-', '_');
                           return name;
                         });

TEST_P(TinyFamily, TenStepsMatchTransformersHoweverTheyAreSplit) {
  train("--steps 10 --stages 3");
  const std::vector<nlohmann::json> steps = read_json_lines(folder / "metrics");
  ASSERT_EQ(steps.size(), 10);
  for (size_t i = 0; i < steps.size(); ++i) {
    const nlohmann::json& theirs = expected.at("steps").at(i);
    const double norm = theirs.at("grad_norm");
    EXPECT_NEAR(steps[i].at("loss"), theirs.at("loss"), 2e-5) << i;
    EXPECT_NEAR(steps[i].at("grad_norm"), norm, 1e-4 * norm) << i;
  }
  const std::string split = read_file(out / "model.safetensors");
  train("--steps 10 --stages 1 --graphs");
  EXPECT_TRUE(read_file(out / "model.safetensors") == split);
}

TEST_P(TinyFamily, GreedyTokensAreThoseOfTransformers) {
  const Words generate = words("generate --stages 1 --temperature 0 --max-tokens 30 --json",
                               {"--model", model, "--prompt", "The ferry left"});
  EXPECT_EQ(troupe_json(generate).at("ids"), expected.at("greedy"));
}

TEST_P(TinyFamily, SavedModelHasTheSameNamesAndTheLossOfTransformers) {
  const lm::ModelFolder original = lm::ModelFolder::read(model);
  original.write(out, original.weights);
  EXPECT_NEAR(loss_of(out), expected.at("short_loss"), 1e-5);
  EXPECT_EQ(lm::ModelFolder::read(out).config.settings, original.config.settings);
  const Weights saved = read_safetensors(out / "model.safetensors");
  for (const auto& [name, tensor] : read_safetensors(model / "model.safetensors")) {
    EXPECT_TRUE(saved.contains(name)) << name;
  }
}

TEST_P(TinyFamily, AdapterLearnsAndMerges) {
  train("--steps 4 --stages 1 --lora-rank 2");
  troupe_json({"merge", "--model", out, "--out", folder / "merged"});
  const double adapted = loss_of(out);
  EXPECT_LT(adapted, expected.at("short_loss").get<double>() - 0.01);
  EXPECT_NEAR(loss_of(folder / "merged"), adapted, 1e-5);
}

TEST(Experts, AreReadFromOneTensorAsFromOneEach) {
  const lm::ModelFolder apart = lm::ModelFolder::read(reference("families/qwen3_moe"));
  Weights fused;
  for (const auto& [name, weight] : apart.weights) {
    if (name.find(".experts.") == std::string::npos) {
      fused[name] = weight;
    } else {
      fused[name.substr(0, name.rfind('.'))] =
          LazyTensor::of(weight.read().view({5, -1, weight.shape[1]}));
    }
  }
  const TempDir folder;
  write_file(folder / "config.json", apart.config_text);
  write_safetensors(folder / "model.safetensors", fused);
  for (const auto& [name, weight] : lm::ModelFolder::read(folder.path()).weights) {
    EXPECT_TRUE(same_bits(weight.read(), apart.weights.at(name).read())) << name;
  }
}

TEST(Experts, RouterLossIsReportedAndCanBeSwitchedOff) {
  const TempDir folder;
  const auto first_step = [&](const std::string& flags) {
    troupe_json(words("train --seq 16 --batch 2 --steps 1 --stages 1" + flags,
                      {"--model", reference("families/qwen3_moe"), "--data",
                       reference("text/sample.txt"), "--metrics", folder / "metrics"}));
    return read_json_lines(folder / "metrics").back();
  };
  const nlohmann::json with = first_step("");
  const nlohmann::json without = first_step(" --router-loss 0");
  EXPECT_FALSE(without.contains("router_loss"));
  EXPECT_GT(with.at("router_loss"), 0.5);
  EXPECT_NEAR(with.at("loss").get<double>() - with.at("router_loss").get<double>(),
              without.at("loss"), 1e-5);
  EXPECT_ERROR(lm::ModelConfig().set_router_loss(1), InputError, "no experts");
}

TEST(Experts, MuonTakesEachOnItsOwnAndLeavesTheEndsToAdamW) {
  lm::ModelFolder model = lm::ModelFolder::read(reference("families/qwen3_moe"));
  model.add_adapter(
      {.rank = 2, .alpha = 2, .targets = {"embed_tokens", "lm_head", "q_proj", "down_proj"}});
  const Chain chain(lm::make_model(model.config));
  for (const auto& [name, tensor, init] : chain.named_tensors()) {
    const bool is_hidden = tensor.rank() == 2 && name.starts_with("model.layers.");
    const int64_t stacked = name.find(".experts.") != std::string::npos ? 5 : 1;
    EXPECT_EQ(optim::muon_matrices(tensor), is_hidden ? stacked : 0) << name;
  }
}

TEST(Multimodal, HeadIsTiedWhereNoneIsStored) {
  const TempDir folder;
  std::filesystem::copy(reference("families/gemma3"), folder.path());
  patch_json(folder / "config.json", {{"tie_word_embeddings", false}});
  EXPECT_TRUE(lm::ModelFolder::read(folder.path()).config.tied);
}

TEST(OwnFamily, IsReadAndSavedOnceItIsRegistered) {
  const auto describe = [](const lm::ModelConfig& config, const lm::Json& settings) {
    lm::Architecture model = lm::gated_decoder(config, lm::parse_rotary(config, settings));
    model.last_norm = lm::required<std::string>(settings, "last_norm");
    return model;
  };
  const TempDir folder;
  write_file(folder / "config.json", R"({"model_type": "ferry", "last_norm": "stern"})");
  EXPECT_ERROR(lm::ModelFolder::read(folder.path()), InputError, "ferry");
  const lm::Family ferry{.class_prefix = "Ferry",
                         .defaults = {.family = "ferry"},
                         .settings = {"last_norm"},
                         .describe = describe};
  lm::register_family(ferry);
  EXPECT_ERROR(lm::register_family(ferry), InputError, "already");

  const lm::ModelFolder model = lm::ModelFolder::read(folder.path());
  model.write(folder / "saved", Chain(lm::make_model(model.config)).weights());
  EXPECT_TRUE(lm::ModelFolder::read(folder / "saved").weights.contains("model.stern.weight"));
  EXPECT_EQ(read_json(folder / "saved/config.json").at("architectures")[0], "FerryForCausalLM");
}

TEST(LongRope, EachPackedTextChoosesItsOwnFactors) {
  const lm::ModelFolder phi = lm::ModelFolder::read(reference("families/phi3"));
  Chain model(lm::make_model(phi.config));
  model.load(phi.weights);
  const auto loss_of = [&](const std::vector<Example>& texts) {
    return model.forward(lm::PackedBatch::pack(texts).to_batch())[0].tensor().item();
  };
  const auto text = [](int64_t length) { return Example{arange(length), arange(length) + 1}; };
  const int64_t bound = phi.config.short_context();
  EXPECT_NEAR(loss_of({text(bound), text(bound + 1)}),
              loss_of({text(bound)}) + loss_of({text(bound + 1)}), 1e-3);
}

TEST(FamilyIdentity, FollowsWhatIsComputedAndNotHowItIsSpelled) {
  const auto identity = [](const char* settings, int64_t positions = 256) {
    return lm::model_spec({.positions = positions, .family = "qwen3", .settings = settings})
        .identity;
  };
  EXPECT_EQ(identity("{}"), identity(R"({"rope_theta": 10000, "use_sliding_window": false})"));
  const char* yarn =
      R"({"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 64}})";
  EXPECT_NE(identity(yarn), identity(yarn, 512));

  // A tied head trains the embedding's rows, whether or not the adapter lists them again.
  EXPECT_EQ(
      lm::model_spec({.lora = {.rank = 1, .embedding_tokens = {3}}}).identity,
      lm::model_spec({.lora = {.rank = 1, .embedding_tokens = {3}, .head_tokens = {3}}}).identity);
}

TEST(FamilySettings, WhatIsLeftOutTakesTheFamilysOwnDefault) {
  const TempDir folder;
  const auto read = [&](const std::string& text) {
    write_file(folder / "config.json", text);
    return lm::ModelFolder::read(folder.path()).config;
  };
  EXPECT_EQ(read(R"({"model_type": "qwen2", "num_attention_heads": 64})").key_value_heads, 32);
  EXPECT_EQ(read(R"({"model_type": "llama", "num_attention_heads": 64})").key_value_heads, 64);
  EXPECT_EQ(read(R"({"model_type": "qwen3", "num_key_value_heads": null})").head_width, 128);
  EXPECT_EQ(read(R"({"model_type": "gemma3_text"})").padding_id, 0);
  EXPECT_EQ(read(R"({"model_type": "gemma3_text", "pad_token_id": null})").padding_id, -1);
  EXPECT_ERROR(read(R"({"model_type": "qwen3", "layer_types": ["full_attention"]})"), InputError,
               "layer_types has 1 entries for 32 layers");
  EXPECT_ERROR(read(R"({"model_type": "gemma3_text",
                        "rope_parameters": {"sliding_attention": {"type": "linear"}}})"),
               InputError, R"(type is "linear")");
  EXPECT_ERROR(read(R"({"model_type": "gemma3_text", "final_logit_softcapping": 30})"), InputError,
               "final_logit_softcapping is 30");
}

}  // namespace
}  // namespace troupe::test
