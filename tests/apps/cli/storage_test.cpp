// What `train` and `merge` store: checkpoints without frozen weights, and models in shards.

#include <gmock/gmock.h>

#include "cli.hpp"
#include "mock_hub.hpp"
#include "support/expect.hpp"
#include "troupe/lm/saving.hpp"
#include "troupe/pipeline/recovery.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

class RunStorage : public testing::Test {
 protected:
  RunStorage() { fs::copy(reference_gpt2(), base); }

  Words train(const std::string& model, const std::string& flags, const char* out = "run") const {
    return words(
        "train --batch 4 --seq 8 --stages 1 --lr 0.01 " + flags,
        {"--model", model, "--data", reference_gpt2() / "tokens.bin", "--out", folder / out});
  }

  static void succeed(const Words& arguments) {
    const Outcome outcome = run_troupe(arguments);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
  }

  /// Gives one weight of the model in `base` that value throughout.
  void fill_weight(const std::string& name, double value) const {
    Weights weights = read_safetensors(base / "model.safetensors");
    weights.at(name) = LazyTensor::of(full(weights.at(name).shape, value, DType::f32));
    write_safetensors(base / "model.safetensors", weights);
  }

  std::vector<std::string> weight_files(const char* out) const {
    std::vector<std::string> names;
    for (const fs::path& path : fs::directory_iterator(folder / out)) {
      if (path.filename().native().starts_with("model")) names.push_back(path.filename());
    }
    std::ranges::sort(names);
    return names;
  }

  CheckpointSummary checkpoint() const {
    return peek_checkpoint(folder / "run/checkpoints").value();
  }

  TempDir folder;
  fs::path base = canonical(folder.path()) / "base";
  std::string lora = "--lora-rank 2 --steps 3 ";
};

TEST_F(RunStorage, AnAdaptersRunFindsItsBaseAgainOrSaysWhatIsMissing) {
  succeed(train(base, lora, "straight"));
  succeed(train(base, lora + "--max-time 1e-6"));
  EXPECT_EQ(checkpoint().source, base);
  EXPECT_LT(file_size(folder / "run/checkpoints/step-00000001/tensors.bin"),
            3 * file_size(folder / "run/adapter_model.safetensors"));

  const fs::path moved = base.parent_path() / "moved";
  fs::rename(base, moved);
  expect_one_line(
      train(base, lora + "--resume"), 2,
      fmt::format("more frozen weights from {0}, and there is no folder {0}", base.string()));
  fs::copy(moved, base);
  fill_weight("transformer.ln_f.bias", 1);
  expect_one_line(train(base, lora + "--resume"), 2,
                  fmt::format("'transformer.ln_f.bias' from {}, and it has changed there; put the "
                              "original back, or resume with a copy of it, as --model",
                              base.string()));

  succeed(train(moved, lora + "--resume"));
  EXPECT_EQ(checkpoint().source, moved);
  EXPECT_TRUE(read_file(folder / "run/adapter_model.safetensors") ==
              read_file(folder / "straight/adapter_model.safetensors"));
}

TEST_F(RunStorage, ABaseThatTheRunWillReplaceIsHeld) {
  fs::create_directory(folder / "run");
  fs::rename(base / "model.safetensors", folder / "run/model.safetensors");
  fs::create_symlink(folder / "run/model.safetensors", base / "model.safetensors");
  succeed(train(base, lora + "--overwrite"));
  EXPECT_TRUE(
      same_bits(checkpoint_weights(folder / "run/checkpoints").at("transformer.wte.weight").read(),
                read_safetensors(reference_gpt2() / "model.safetensors")
                    .at("transformer.wte.weight")
                    .read()));
}

TEST_F(RunStorage, ARunKeepsToItsCommitWhenTheHubMovesOn) {
  MockHub hub(base);
  const auto succeed_with = [&](const char* variable, const Words& arguments) {
    Words all{variable, "no_proxy=127.0.0.1", "HF_ENDPOINT=" + hub.endpoint(),
              "HF_HUB_CACHE=" + (folder / "cache").string(), troupe_program()};
    std::ranges::copy(arguments, std::back_inserter(all));
    Process process("/usr/bin/env", all);
    EXPECT_EQ(process.wait(), 0) << process.err();
  };
  succeed_with("HF_HUB_OFFLINE=0", train("org/name", lora + "--max-time 1e-6"));
  fill_weight("transformer.ln_f.bias", 1);
  hub.behave({.commit = std::string(40, 'b')});
  succeed_with("HF_HUB_OFFLINE=0", train("org/name", lora, "later"));
  // The cache's branch has moved too. The mock, unlike the Hub, serves no earlier commit.
  succeed_with("HF_HUB_OFFLINE=1", train("org/name", lora + "--resume"));
  EXPECT_EQ(checkpoint().steps, 3);
  EXPECT_EQ(checkpoint().source, "org/name@" + std::string(40, 'a'));
  EXPECT_EQ(read_json(folder / "run/adapter_config.json")["revision"], std::string(40, 'a'));
}

TEST_F(RunStorage, TheSavedTypeIsTrueLastsOverAResumeAndNeverOverflows) {
  fill_weight("transformer.ln_f.bias", 7e4);
  const Outcome refused = run_troupe(train(base, "--steps 1 --save-dtype f16"));
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(
      refused.err,
      HasSubstr("cannot save 'transformer.ln_f.bias' as f16: it has a value of magnitude 70000"));
  EXPECT_THAT(weight_files("run"), ElementsAre());

  succeed(train(base, "--resume --steps 2 --save-dtype bf16"));
  succeed(train(base, "--resume --steps 3"));
  const Weights trained = checkpoint_weights(folder / "run/checkpoints");
  const Weights saved = read_safetensors(folder / "run/model.safetensors");
  for (const auto& [name, tensor] : trained) {
    EXPECT_TRUE(same_bits(saved.at(name).read(), tensor.read().to(DType::bf16))) << name;
  }
  const nlohmann::json config = read_json(folder / "run/config.json");
  EXPECT_EQ(config["dtype"], "bfloat16");
  EXPECT_EQ(config["torch_dtype"], "bfloat16");
}

TEST_F(RunStorage, AModelIsSavedWithItsTokenizerAfterItsFolderHasGone) {
  fs::copy(reference("llama"), folder / "llama");
  const lm::ModelFolder model = lm::ModelFolder::read(folder / "llama");
  fs::remove_all(folder / "llama");
  model.write(folder / "saved", model.weights);
  EXPECT_EQ(read_file(folder / "saved/tokenizer.json"),
            read_file(reference("llama/tokenizer.json")));
}

TEST_F(RunStorage, AQuantizeThatHasChangedOrDoesNothingIsNamed) {
  const Outcome first = run_troupe(train(base, "--steps 1 --lora-rank 2 --quantize int8"));
  EXPECT_THAT(first.err, HasSubstr("width of 21 is no multiple of 32"));
  const Outcome second = run_troupe(train(base, "--steps 2 --lora-rank 2 --resume"));
  EXPECT_THAT(second.err, HasSubstr("'--quantize' has changed, from int8 to none"));
}

TEST_F(RunStorage, ShardsAndSingleFilesReplaceEachOther) {
  const auto merge = [&](const std::string& flags) {
    succeed(words("merge --overwrite " + flags,
                  {"--model", folder / "run", "--out", folder / "merged"}));
    return lm::ModelFolder::read(folder / "merged");
  };
  succeed(train(base, lora));
  const lm::ModelFolder whole = merge("");
  const auto bytes = static_cast<double>(file_size(folder / "merged/model.safetensors"));
  write_file(folder / "merged/model-00001-of-00009.safetensors.0123abcd.part", "left by a kill");
  const fs::path bystander = folder / "merged/model-0.5b-backup.safetensors";
  write_file(bystander, "no shard");

  const lm::ModelFolder divided = merge(fmt::format("--max-shard-size {}KB", bytes * 0.8e-3));
  EXPECT_TRUE(fs::remove(bystander));
  EXPECT_THAT(weight_files("merged"),
              ElementsAre("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                          "model.safetensors.index.json"));
  int64_t total = 0;
  for (const auto& [name, tensor] : whole.weights) {
    EXPECT_TRUE(same_bits(divided.weights.at(name).read(), tensor.read())) << name;
    total += tensor.read().bytes();
  }
  EXPECT_EQ(read_json(folder / "merged/model.safetensors.index.json")["metadata"]["total_size"],
            total);

  // In place, and from the very shards that it replaces.
  save_model(divided, folder / "merged", divided.weights, {.dtype = DType::f16});
  EXPECT_THAT(weight_files("merged"), ElementsAre("model.safetensors"));
  EXPECT_EQ(read_json(folder / "merged/config.json")["dtype"], "float16");
}

}  // namespace
}  // namespace troupe::test
