#include "troupe/lm/model_folder.hpp"

#include <set>

#include "cli.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

class ModelFolders : public testing::Test {
 protected:
  lm::ModelFolder with_config(const std::string& text) {
    write_file(folder / "config.json", text);
    return lm::ModelFolder::read(folder.path());
  }

  lm::ModelFolder with_weights(const Weights& weights) {
    write_safetensors(folder / "model.safetensors", weights);
    return with_config(read_file(reference_gpt2() / "config.json"));
  }

  TempDir folder;
  Weights stored = read_safetensors(reference_gpt2() / "model.safetensors");
};

TEST_F(ModelFolders, ConfigTakesTheDefaultsAndSynonymsOfTransformers) {
  const lm::ModelFolder model = with_config(
      "\xEF\xBB\xBF{\"model_type\": \"gpt2\",\r\n \"hidden_size\": 24, \"n_inner\": null, "
      "\"note\": \"kept\"}");
  EXPECT_EQ(model.config.vocabulary, 50257);
  EXPECT_EQ(model.config.width, 24);
  EXPECT_EQ(model.config.inner_width, 96);
  EXPECT_EQ(model.config.residual_dropout, 0.1);
  EXPECT_TRUE(model.weights.empty());
  model.write(folder / "copy", {});
  EXPECT_EQ(nlohmann::json::parse(read_file(folder / "copy/config.json")).at("note"), "kept");
}

TEST_F(ModelFolders, FaultyConfigIsRefusedByName) {
  EXPECT_ERROR(with_config("{\n\"n_embd\": 8,"), InputError,
               "config.json: it is not valid JSON: parse error at line 2");
  EXPECT_ERROR(with_config("[]"), InputError, "not a JSON object");
  EXPECT_ERROR(with_config("{}"), InputError, "no model_type");
  EXPECT_ERROR(with_config("\xFF\xFE{"), InputError, "UTF-16");
  EXPECT_ERROR(with_config(std::string(100'000, '[')), InputError, "nests more than 32");
  EXPECT_ERROR(with_config(R"({"model_type": "gemma"})"), InputError, R"(model_type is "gemma")");
  EXPECT_ERROR(with_config(R"({"n_embd": "8"})"), InputError, "must be a whole number");
  EXPECT_ERROR(with_config(R"({"n_embd": 12, "n_layer": -1})"), InputError, "n_layer is -1");
  EXPECT_ERROR(with_config(R"({"n_embd": 12, "attn_pdrop": null})"), InputError,
               "attn_pdrop is null");
  EXPECT_ERROR(with_config(R"({"n_embd": 10})"), InputError, "does not divide into 12 heads");
  EXPECT_ERROR(with_config(R"({"n_embd": 12, "activation_function": "mish"})"), InputError,
               "'mish'");
  EXPECT_ERROR(with_config(R"({"n_embd": 12, "add_cross_attention": true})"), InputError,
               "add_cross_attention");
}

TEST_F(ModelFolders, OldCheckpointsWithoutPrefixAndWithMasksLoad) {
  Weights old{{"h.0.attn.bias", LazyTensor::of(ones({1, 1, 23, 23}, DType::boolean))},
              {"lm_head.weight", stored.at("transformer.wte.weight")}};
  for (const auto& [name, tensor] : stored) old[name.substr(name.find('.') + 1)] = tensor;
  const Weights weights = with_weights(old).weights;
  EXPECT_EQ(weights.size(), stored.size());
  for (const auto& [name, tensor] : stored)
    EXPECT_TRUE(same_bits(weights.at(name).read(), tensor.read()));
}

TEST_F(ModelFolders, TiedHeadThatDiffersFromTheEmbeddingIsRefused) {
  stored["lm_head.weight"] = LazyTensor::of(stored.at("transformer.wte.weight").read() * 2.0);
  EXPECT_ERROR(with_weights(stored), InputError, "set tie_word_embeddings to false");
}

TEST_F(ModelFolders, CompanionMayNotBeALinkToOutside) {
  const TempDir outside;
  write_file(outside / "notes", "mine");
  write_file(folder / "notes", "the model's");
  std::filesystem::create_symlink("notes", folder / "merges.txt");
  EXPECT_EQ(with_weights(stored).companions.size(), 1);
  std::filesystem::create_symlink(outside / "notes", folder / "added_tokens.json");
  EXPECT_ERROR(lm::ModelFolder::read(folder.path()), InputError, "outside the model's folder");
}

TEST_F(ModelFolders, TrainedModelThatLacksItsTokenizerReadsIdsButNoText) {
  stored["transformer.wte.weight"] = LazyTensor::of(zeros({2000, 21}));
  write_safetensors(folder / "model.safetensors", stored);
  write_file(folder / "config.json", read_file(reference_gpt2() / "config.json"));
  patch_json(folder / "config.json", {{"vocab_size", 2000}});
  const auto eval = [&](const std::filesystem::path& data) {
    return words("eval --stages 1", {"--model", folder.path(), "--data", data});
  };
  expect_one_line(eval(reference("text/sample.txt")), 2, "vocabulary of 2000 but no tokenizer");
  EXPECT_EQ(run_troupe(eval(reference("gpt2/tokens.bin"))).status, 0);
}

TEST_F(ModelFolders, WeightsThatDoNotFitAreNeverPassedOver) {
  for (const std::string name : {"pytorch_model.bin", "model.fp16.safetensors", "last.pt"}) {
    write_file(folder / name, "");
    EXPECT_ERROR(with_config(R"({"n_embd": 12})"), InputError, name + " cannot be read");
    std::filesystem::remove(folder / name);
  }
  stored["transformer.h.9.ln_1.bias"] = LazyTensor::of(zeros({21}));
  EXPECT_ERROR(with_weights(stored), InputError, "has no tensor 'transformer.h.9.ln_1.bias'");
  stored["transformer.wpe.weight"] = LazyTensor::of(zeros({2, 21}));
  EXPECT_ERROR(with_weights(stored), InputError, "is (2, 21) in the weights, but (23, 21)");
  stored.erase("transformer.ln_f.bias");
  EXPECT_ERROR(with_weights(stored), InputError, "no tensor 'transformer.ln_f.bias'");
}

TEST_F(ModelFolders, LlamaSettingsThatAreNotSupportedAreRefusedByName) {
  for (const auto& [setting, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"("rope_scaling": {"rope_type": "axial"})", R"(rope_type is "axial")"},
           {R"("rope_parameters": {"type": "longrope"})",
            "short_factor has 0 numbers, but must have 64"},
           {R"("rope_scaling": {"rope_type": "llama3", "factor": 8})", "low_freq_factor is null"},
           {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
           {R"("rope_interleaved": true)", "rope_interleaved is true"},
           {R"("use_sliding_window": true)", "use_sliding_window is true"},
           {R"("layer_types": ["sliding_attention"])", "sliding_attention"},
           {R"("quantization_config": {"bits": 4})", "quantization_config"},
           {R"("architectures": ["LlamaForTokenClassification"])", "ForTokenClassification"},
           {R"("num_key_value_heads": 5)", "32 heads do not divide among 5"},
           {R"("head_dim": 7)", "an even width, not 7"},
           {R"("vocab_size": 16000000)", "over the limit"},
       }) {
    EXPECT_ERROR(with_config(R"({"model_type": "llama", )" + setting + "}"), InputError, cause);
  }
}

TEST_F(ModelFolders, PicklesAndPointersAreNamedAsSuch) {
  write_file(folder / "pytorch_model.bin", "PK\3\4");
  EXPECT_ERROR(with_config(R"({"n_embd": 12})"), InputError, "it is a pickle");
  write_file(folder / "model.safetensors", "PK\3\4 an archive under another name");
  EXPECT_ERROR(with_config(R"({"n_embd": 12})"), InputError, "it is a pickle");
  write_file(folder / "model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_ERROR(with_config(R"({"n_embd": 12})"), InputError, "Git LFS pointer");
}

TEST_F(ModelFolders, ShardsMustAgreeWithTheirIndex) {
  std::filesystem::copy(reference("llama"), folder.path());
  const auto with_norm_in = [&](const std::string& shard) {
    patch_json(folder / "model.safetensors.index.json",
               {{"weight_map", {{"model.norm.weight", shard}}}});
    lm::ModelFolder::read(folder.path());
  };
  EXPECT_ERROR(with_norm_in("../x.safetensors"), InputError, "in the same folder");
  EXPECT_ERROR(with_norm_in("x.safetensors"), InputError, "x.safetensors: No such file");
  write_safetensors(folder / "x.safetensors", {});
  EXPECT_ERROR(with_norm_in("x.safetensors"), InputError, "has no tensor 'model.norm.weight'");
  write_safetensors(folder / "x.safetensors", {{"model.norm.weight", LazyTensor::of(ones({24}))}});
  EXPECT_ERROR(with_norm_in("x.safetensors"), InputError, "so does another shard");
}

TEST_F(ModelFolders, WritingLeavesNothingOfAnEarlierModel) {
  std::filesystem::copy(reference("llama"), folder.path());
  const lm::ModelFolder gpt2 = lm::ModelFolder::read(reference_gpt2());
  gpt2.write(folder.path(), gpt2.weights);
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder.path())) {
    names.insert(entry.path().filename());
  }
  EXPECT_EQ(names, std::set<std::string>({"config.json", "expected.json", "generation_config.json",
                                          "model.safetensors"}));
}

}  // namespace
}  // namespace troupe::test
