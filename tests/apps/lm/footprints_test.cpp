// The estimates of memory, against what the layers and the stages allocate.

#include "troupe/lm/footprints.hpp"

#include <gmock/gmock.h>

#include "cli.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

TEST(Footprints, AreWhatTheLayersKeep) {
  constexpr int64_t tokens = 64;
  const Batch microbatch = lm::PackedBatch::pack({{arange(tokens), arange(tokens)}}).to_batch();
  for (const std::string family :
       {"gemma3_text", "gpt2", "gpt_neox", "llama", "phi3", "qwen3", "qwen3_5_text", "qwen3_moe"}) {
    const std::string target = lm::ModelConfig{.family = family}.projections().front();
    for (const lm::Lora& lora :
         {lm::Lora{}, lm::Lora{.rank = 8}, lm::Lora{.rank = 8, .dropout = 0.1},
          lm::Lora{.rank = 8, .targets = {target}}}) {
      const lm::ModelConfig config{
          .layers = 2,
          .activation = family.starts_with("g") ? "gelu_new" : "silu",
          .family = family,
          .settings =
              R"({"num_experts": 8, "num_experts_per_tok": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4})",
          .lora = lora,
          .key_value_heads = 2};
      const Footprints counted =
          training_footprints(config, lm::Workload::of_sample(tokens, tokens));
      const std::vector<Cost> measured = measured_costs(lm::make_model(config), microbatch);
      // A measured layer's bytes include its output and not its input, which are of one size.
      for (const int layer : {3, 4}) {
        const auto kept = static_cast<double>(measured[layer].activation_bytes);
        EXPECT_NEAR(counted[layer].kept, kept, 0.07 * kept)
            << family << ", layer " << layer << ", rank " << lora.rank << ", dropout "
            << lora.dropout << ", " << lora.targets.size() << " targets";
      }
    }
  }
}

TEST(AutomaticRecompute, ComesOnlyWhenTheActivationsDoNotFitAndNoFlagSays) {
  // Each token keeps at least 4 bytes for each inner feature, so 2^18 of them overflow the machine.
  const TempDir folder;
  write_file(folder / "config.json",
             fmt::format(R"({{"model_type": "gpt2", "n_inner": {}, "n_embd": 2, "n_head": 1,
                              "n_layer": 1, "vocab_size": 256}})",
                         available_memory() >> 19));
  write_file(folder / "text.txt", std::string(300'000, 'a'));
  const auto first_lines = [&](const std::string& flags) {
    const Process run = start_troupe(
        words("train --stages 1 --steps 1 --seq 128 --microbatches 512 --schedule gpipe " + flags,
              {"--model", folder.path(), "--data", folder / "text.txt"}));
    const auto has_decided = testing::ContainsRegex("warning|\nschedule");
    EXPECT_TRUE(eventually([&] { return testing::Value(run.err(), has_decided); }));
    return run.err();
  };
  using testing::HasSubstr;
  using testing::Not;
  EXPECT_THAT(first_lines("--batch 2048"),
              testing::AllOf(HasSubstr("using --recompute"), Not(HasSubstr("warning"))));
  EXPECT_THAT(first_lines("--batch 2048 --recompute never"), HasSubstr("warning: the stages need"));
  EXPECT_THAT(first_lines("--batch 2"), Not(HasSubstr("recompute")));
}

}  // namespace
}  // namespace troupe::test
