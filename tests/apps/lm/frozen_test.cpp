// Frozen weights in their stored type and in blocks, against the same values in f32.

#include <gmock/gmock.h>

#include "cli.hpp"
#include "support/expect.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/pipeline/chain.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/quantize.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

using lm::Quantization;

/// Its inner width does not divide into blocks.
lm::ModelConfig narrow_model(const std::string& family) {
  return {.width = 64,
          .inner_width = 80,
          .layers = 1,
          .heads = 2,
          .activation = "silu",
          .tied = family != "qwen2",
          .family = family,
          .settings = R"({"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
                          "linear_num_key_heads": 1, "linear_num_value_heads": 1})",
          .key_value_heads = 2};
}

Weights mapped(const Weights& weights, const auto& change) {
  Weights result;
  for (const auto& [name, tensor] : weights) {
    result[name] = LazyTensor::of(change(name, tensor.read()));
  }
  return result;
}

Weights converted(const Weights& weights, DType type) {
  return mapped(weights, [&](const std::string&, const Tensor& x) { return x.to(type); });
}

Weights random_weights(const lm::ModelConfig& config, DType type) {
  return converted(Chain(lm::make_model(config), 1).weights(), type);
}

/// In f32, the values that `--quantize` is documented to compute with.
Weights rounded_to_blocks(const Weights& weights, Quantization quantization) {
  return mapped(weights, [&](const std::string& name, const Tensor& x) {
    const auto is_named = [&](const char* module) {
      return name.ends_with(fmt::format("{}.weight", module));
    };
    if (x.rank() < 2 || x.size(1) % 32 != 0 ||
        std::ranges::any_of(std::array{"wpe", "gate", "in_proj_a", "in_proj_b"}, is_named)) {
      return x.to(DType::f32);
    }
    const bool is_table = x.size(0) == 256;
    const bool has_four_bits = quantization == Quantization::int4 && !is_table;
    return dequantize(quantize(x, has_four_bits ? DType::q4 : DType::q8));
  });
}

Batch packed_text(int64_t tokens) {
  const Tensor ids = arange(tokens) * 3;
  return Batch::dealt({lm::PackedBatch::pack({{ids, ids + 3}}).to_batch()});
}

class FrozenWeights : public testing::TestWithParam<std::string> {
 protected:
  struct Trained {
    Weights weights;
    int64_t loaded_bytes = 0;
  };

  /// Two steps of LoRA, which also trains two tokens' rows. The second step follows a resume.
  Trained train(const Weights& base, Quantization quantization = {}, bool graphs = false) {
    lm::ModelConfig adapted = config;
    adapted.lora = {.rank = 2, .alpha = 4, .embedding_tokens = {3, 9}};
    adapted.quantization = quantization;
    const TempDir folder;
    PipeOptions options{.loss = lm::packed_loss, .weights = base, .graphs = graphs};
    options.checkpoints = {.folder = folder.path(), .earlier = CheckpointOptions::Earlier::resume};
    options.on_event = [](const PipeEvent&) {};
    Trained result;
    for (int run = 0; run < 2; ++run) {
      const int64_t before = memory_stats().in_use;
      Pipe pipe(cluster, lm::model_spec(adapted), options);
      if (run == 0) result.loaded_bytes = pipe.memory().back().in_use - before;
      for (int step = 0; step < (graphs ? 3 : 1); ++step) {
        EXPECT_TRUE(pipe.train_step(packed_text(9), {}).applied);
      }
      pipe.checkpoint();
      result.weights = converted(pipe.weights(), DType::f32);
    }
    return result;
  }

  static void expect_same(const Weights& actual, const Weights& expected) {
    ASSERT_EQ(actual.size(), expected.size());
    for (const auto& [name, tensor] : expected) {
      EXPECT_TRUE(same_bits(actual.at(name).read(), tensor.read())) << name;
    }
  }

  lm::ModelConfig config = narrow_model(GetParam());
  Cluster cluster{{.stages = 2, .in_process = true}};
};

INSTANTIATE_TEST_SUITE_P(Tiny, FrozenWeights,
                         testing::Values("gemma3_text", "gpt2", "gpt_neox", "llama", "qwen2",
                                         "qwen3_5_text", "qwen3_moe"),
                         [](const auto& test) { return test.param; });

TEST_P(FrozenWeights, StoredTypeSavesMemoryAndChangesNoBit) {
  for (const DType type : {DType::bf16, DType::f16}) {
    const Weights stored = random_weights(config, type);
    const Trained narrow = train(stored);
    const Trained wide = train(converted(stored, DType::f32));
    expect_same(narrow.weights, wide.weights);
    EXPECT_LT(narrow.loaded_bytes, wide.loaded_bytes * 0.7);
  }
}

TEST_P(FrozenWeights, BlocksTrainAsTheirValuesInF32Do) {
  const Weights stored = random_weights(config, DType::bf16);
  for (const Quantization quantization : {Quantization::int8, Quantization::int4}) {
    const bool graphs = quantization == Quantization::int4;
    const Trained blocks = train(stored, quantization, graphs);
    const Trained wide = train(rounded_to_blocks(stored, quantization), {}, graphs);
    expect_same(blocks.weights, wide.weights);
    EXPECT_LT(blocks.loaded_bytes, wide.loaded_bytes * 0.5);
  }
}

TEST_P(FrozenWeights, LaterLoadIsNotRoundedToTheStoredType) {
  Pipe pipe(cluster, lm::model_spec(config),
            {.frozen = {"*"}, .weights = random_weights(config, DType::bf16)});
  const Weights exact = random_weights(config, DType::f32);
  pipe.load(exact);
  expect_same(pipe.weights(), exact);
}

TEST_P(FrozenWeights, BlocksCannotBeTrained) {
  config.quantization = Quantization::int8;
  EXPECT_ERROR(Pipe(cluster, lm::model_spec(config)), InputError, "freeze it, or use LoRA");
  EXPECT_ERROR(Chain(lm::make_model(config), 0), InputError, "run the model in a Pipe");
}

TEST(LargeWeight, ArrivesInPiecesAsIfItCameWhole) {
  lm::ModelConfig config = narrow_model("llama");
  config.vocabulary = 33'000;  // Just over one piece.
  const Weights stored{{"model.embed_tokens.weight",
                        LazyTensor::of(randn({config.vocabulary, config.width}).to(DType::bf16))}};
  const auto& [name, table] = *stored.begin();
  Cluster cluster({.stages = 1, .in_process = true});
  for (const Quantization quantization : {Quantization::none, Quantization::int8}) {
    config.quantization = quantization;
    Pipe pipe(cluster, lm::model_spec(config), {.frozen = {"*"}, .weights = stored});
    EXPECT_TRUE(same_bits(pipe.weights().at(name).read(),
                          quantization == Quantization::none
                              ? table.read().to(DType::f32)
                              : dequantize(quantize(table.read(), DType::q8))));
  }
}

TEST(Blocks, CrossALink) {
  const Tensor blocks = quantize(randn({3, 64}), DType::q4).slice(1, 1);
  EXPECT_TRUE(same_bits(dequantize(decode<Tensor>(encode(blocks))), dequantize(blocks)));
}

class QuantizeFlag : public testing::Test {
 protected:
  QuantizeFlag() { base.write(model, stored); }

  Words with_model(const std::string& line, const Words& more = {}) const {
    Words all = words(line, more);
    all.insert(all.end(), {"--model", model});
    if (!line.starts_with("generate")) {
      all.insert(all.end(), {"--seq", "32", "--data", reference("text/sample.txt")});
    }
    return all;
  }

  TempDir folder;
  std::filesystem::path model = folder / "model";
  lm::ModelFolder base{.config = narrow_model("llama")};
  Weights stored = random_weights(base.config, DType::bf16);
};

TEST_F(QuantizeFlag, EvaluatesGeneratesAndTrainsWithTheRoundedWeights) {
  const auto results = [&](const std::string& flags) {
    const std::filesystem::path out = folder / "out";
    troupe_json(with_model("train --steps 2 --lora-rank 2 --overwrite" + flags, {"--out", out}));
    return std::tuple(troupe_json(with_model("eval --json" + flags)),
                      troupe_json(with_model("generate --json --prompt a --max-tokens 8" + flags)),
                      read_file(out / "adapter_model.safetensors"));
  };
  const auto quantized = results(" --quantize int4");
  write_safetensors(model / "model.safetensors", rounded_to_blocks(stored, Quantization::int4));
  EXPECT_TRUE(quantized == results(""));
}

TEST_F(QuantizeFlag, DpoStartsAtItsReferenceAlsoWithATableThatIsTrainedWhole) {
  troupe_json(words(
      "train --steps 1 --batch 2 --quantize int4 --lora-rank 2 --lora-modules-to-save lm_head",
      {"--model", model, "--data", reference("dpo/raw.jsonl"), "--metrics", folder / "metrics"}));
  EXPECT_NEAR(read_json_lines(folder / "metrics").at(0).at("reward_margin"), 0, 1e-6);
}

TEST_F(QuantizeFlag, MistakesAreNamed) {
  expect_one_line(with_model("train --quantize int4"), 2, "add --lora-rank 8");
  expect_one_line(with_model("eval --quantize int3"), 2, "not int8, int4 or none");

  const std::string name = "model.layers.0.mlp.up_proj.weight";
  stored.at(name).read()[5][7].copy_(NAN);
  write_safetensors(model / "model.safetensors", stored);
  expect_one_line(with_model("generate --prompt a --quantize int8"), 1,
                  name + "': quantize: a weight is nan");
}

}  // namespace
}  // namespace troupe::test
