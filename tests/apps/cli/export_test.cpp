// The layout and the refusals of `troupe export`. tests/real/check_gguf.py runs llama.cpp on its
// files.

#include <gmock/gmock.h>

#include "cli.hpp"
#include "troupe/lm/gguf.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/quantize.hpp"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;

class GgufExport : public testing::Test {
 protected:
  Words export_words(const fs::path& model, const std::string& flags = "") const {
    return words("export --overwrite" + flags, {"--model", model, "--gguf", file});
  }

  std::string exported(const fs::path& model, const std::string& flags = "") const {
    const Outcome outcome = run_troupe(export_words(model, flags));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return read_file(file);
  }

  /// The bytes after `key` and its type's code.
  static std::string value_of(const std::string& contents, const std::string& key, size_t bytes) {
    return contents.substr(contents.find(key) + key.size() + sizeof(uint32_t), bytes);
  }

  /// Whether the elements of `x` lie in `contents` at a multiple of ggml's alignment.
  static bool holds(const std::string& contents, const Tensor& x) {
    const Tensor packed = x.contiguous();
    const size_t place = contents.find(
        {reinterpret_cast<const char*>(packed.raw_data()), static_cast<size_t>(packed.bytes())});
    return place != std::string::npos && place % 32 == 0;
  }

  TempDir folder;
  fs::path file = folder / "model.gguf";
};

TEST_F(GgufExport, LlamaHasItsRotaryPairsSideBySideAndItsTemplateAndStop) {
  const lm::ModelFolder model = lm::ModelFolder::read(reference("llama"));
  const std::string contents = exported(reference("llama"));
  EXPECT_TRUE(contents.starts_with(std::string("GGUF\3\0\0\0", 8)));
  EXPECT_TRUE(value_of(contents, "general.architecture", 13).ends_with("llama"));

  const auto weight = [&](const char* name) {
    return model.weights.at(fmt::format("model.layers.0.self_attn.{}.weight", name))
        .read()
        .to(DType::f16);
  };
  const int64_t width = model.config.head_width;
  std::vector<int64_t> rows(model.config.heads * width);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    rows[row] = row / width * width + row % width / 2 + row % 2 * width / 2;
  }
  EXPECT_TRUE(holds(contents, index_select(weight("q_proj"), 0, tensor(rows))));
  EXPECT_TRUE(holds(contents, weight("v_proj")));

  const lm::TextFormat format = model.text_format();
  EXPECT_NE(contents.find(format.chat.source), std::string::npos);
  const auto eos = static_cast<uint32_t>(format.required_eos());
  EXPECT_EQ(value_of(contents, "eos_token_id", 4),
            std::string(reinterpret_cast<const char*>(&eos), 4));
}

TEST_F(GgufExport, AdapterGivesTheFileOfItsMergedModelInBlocksOfEight) {
  const fs::path base = folder / "base";
  const fs::path adapter = folder / "adapter";
  const std::string train = "train --steps 1 --batch 1 --seq 8 --stages 1 --sample 0";
  for (const Words& command :
       {words(train, {"--out", base}),
        words(train + " --lora-rank 2 --lr 0.1", {"--model", base, "--out", adapter}),
        words("merge", {"--model", adapter, "--out", folder / "merged"})}) {
    ASSERT_EQ(run_troupe(command).status, 0);
  }
  const std::string contents = exported(adapter, " --type q8_0");
  EXPECT_TRUE(contents == exported(folder / "merged", " --type q8_0"));
  const Weights merged = lm::ModelFolder::read(folder / "merged").weights;
  const Tensor transposed = merged.at("transformer.h.0.mlp.c_fc.weight").read().transpose();
  EXPECT_TRUE(holds(contents, quantize(transposed, DType::q8)));
}

TEST_F(GgufExport, RefusesWhatLlamaCppWouldComputeDifferently) {
  expect_one_line(export_words(reference("families/qwen3_5_text")), 2, "linear or gated attention");
  expect_one_line(export_words(reference("families/qwen3_moe")), 2,
                  "mix of dense blocks and experts");
  const fs::path model = folder / "llama";
  fs::copy(reference("llama"), model);
  patch_json(model / "tokenizer.json", {{"normalizer", {{"type", "Lowercase"}}}});
  expect_one_line(export_words(model), 2, "does not have its normalizer");
  EXPECT_FALSE(exists(file));
}

TEST_F(GgufExport, RefusesASentencePieceThatSplitsAndAGemmaOfWindowsAlone) {
  const fs::path model = folder / "llama";
  fs::copy(reference("llama"), model);
  patch_json(model / "tokenizer.json", {{"model", {{"byte_fallback", true}}}});
  expect_one_line(export_words(model), 2, "does not have its pre_tokenizer");

  const fs::path bytes = folder / "gemma";
  fs::copy(reference("families/gemma3_text"), bytes);
  const std::string contents = exported(bytes);
  EXPECT_NE(contents.find("{% set bos_token = '' %}"), std::string::npos);
  patch_json(bytes / "config.json", {{"layer_types", nullptr}, {"sliding_window_pattern", 99}});
  expect_one_line(export_words(bytes), 2, "sliding window in every block");
}

TEST_F(GgufExport, ShortensTheContextToAWindowThatLlamaCppIgnores) {
  EXPECT_THAT(run_troupe(export_words(reference("families/mistral"))).err,
              testing::HasSubstr("context is 7 tokens"));
  EXPECT_EQ(value_of(read_file(file), "llama.context_length", 4), std::string("\7\0\0\0", 4));
}

TEST_F(GgufExport, KeepsAnEarlierFileUnlessItIsReplacedInFull) {
  const std::string earlier = exported(reference("llama"));
  expect_one_line(words("export", {"--model", reference("qwen2"), "--gguf", file}), 2,
                  "pass --overwrite");
  lm::ModelFolder model = lm::ModelFolder::read(reference("llama"));
  LazyTensor& weight = model.weights.at("model.layers.0.mlp.up_proj.weight");
  weight = LazyTensor::of(full(weight.shape, 1e6));
  EXPECT_THROW(lm::export_gguf(model, file), InputError);
  EXPECT_TRUE(read_file(file) == earlier);
}

}  // namespace
}  // namespace troupe::test
