// Checkpoints that refer to their frozen weights.

#include <csignal>

#include "checkpoint/folder.hpp"
#include "models.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

constexpr auto frozen = "l2.linear.weight";
using Names = std::vector<std::string>;

class Sources : public testing::Test {
 protected:
  Sources() {
    options.checkpoints = {folder / "run", 2, CheckpointOptions::Earlier::resume};
    options.checkpoints.source = "base";
    options.weights = {{frozen, LazyTensor::of(given)}};  // The frozen bias is from the seed.
    options.on_event = [](const PipeEvent&) {};
  }

  Weights run_to(int64_t steps, int stages = 2) const {
    Cluster cluster = threads_for(stages);
    Pipe pipe(cluster, eventful_net(), options);
    train_to(pipe, steps);
    return snapshot(pipe.weights());
  }

  Weights straight_to(int64_t steps) const {
    return undisturbed_weights(options, [steps](Pipe& pipe) { train_to(pipe, steps); });
  }

  Names sourced() const { return peek_checkpoint(folder / "run").value().sourced; }
  int64_t stored_bytes(int64_t steps) const {
    return std::ssize(read_file(pipeline::checkpoint_path(folder / "run", steps) / "tensors.bin"));
  }

  TempDir folder;
  Tensor given = randn({4, 5});
  PipeOptions options = device_options();
};

TEST_F(Sources, ACheckpointLeavesOutTheGivenFrozenWeightsAndResumesToTheSameBits) {
  options.weights["l1.linear.bias"] = LazyTensor::of(ones({5}));
  run_to(2);
  EXPECT_EQ(sourced(), Names{frozen});
  options.checkpoints.source = "a copy";
  EXPECT_TRUE(same_weights(run_to(4, 3), straight_to(4)));
  EXPECT_EQ(peek_checkpoint(folder / "run")->source, "a copy");
  EXPECT_TRUE(same_weights(checkpoint_weights(folder / "run", options.weights), straight_to(4)));
  EXPECT_ERROR(checkpoint_weights(folder / "run").at(frozen).read(), ChangedSource, "from a copy");

  options.checkpoints.source.clear();
  run_to(6);
  EXPECT_EQ(stored_bytes(6) - stored_bytes(4), given.bytes());
}

TEST_F(Sources, WithoutANameAProgramResumesWithoutItsWeights) {
  options.checkpoints.source.clear();
  const Weights expected = straight_to(4);
  run_to(2);
  options.weights.clear();
  EXPECT_TRUE(same_weights(run_to(4), expected));
}

TEST_F(Sources, ASourceThatHasChangedOrGoneIsRefusedByName) {
  run_to(2);
  const Weights original = options.weights;
  options.weights[frozen] = LazyTensor::of(given + 1);
  EXPECT_ERROR(run_to(4), ChangedSource, "'l2.linear.weight' from base, and it has changed there");
  options.checkpoints.source = "elsewhere";
  EXPECT_ERROR(run_to(4), ChangedSource, "from base, and the one in elsewhere differs; put the");
  options.weights.clear();
  EXPECT_ERROR(run_to(4), ChangedSource, "from base, and elsewhere has no such tensor");
  options.weights = original;
  EXPECT_TRUE(same_weights(run_to(4), straight_to(4)));
}

TEST_F(Sources, AHeldWeightIsLeftOutLaterOnlyIfTheSourceHasItsValues) {
  options.checkpoints.source.clear();
  const Weights expected = straight_to(6);
  run_to(2);
  options.checkpoints.source = "base";
  options.weights[frozen] = LazyTensor::of(given + 1);
  run_to(4);
  EXPECT_EQ(sourced(), Names{});
  options.weights[frozen] = LazyTensor::of(given);
  EXPECT_TRUE(same_weights(run_to(6), expected));
  EXPECT_EQ(sourced(), Names{frozen});
}

TEST_F(Sources, AFrozenWeightThatWasLoadedOverIsHeld) {
  {
    Cluster cluster = threads_for(2);
    Pipe pipe(cluster, eventful_net(), options);
    Weights changed = pipe.weights();
    changed[frozen] = LazyTensor::of(given * 2);
    pipe.load(changed);
    train_to(pipe, 2);
  }
  EXPECT_TRUE(same_bits(run_to(4).at(frozen).read(), given * 2));
  EXPECT_EQ(sourced(), Names{});
}

TEST_F(Sources, ARecoveryReadsTheSourceAgainAndChecksIt) {
  const Weights expected = straight_to(3);
  write_safetensors(folder / "base", options.weights);
  options.weights = read_safetensors(folder / "base");
  Cluster cluster({.stages = 2});
  Pipe pipe(cluster, eventful_net(), options);
  const auto kill_a_stage = [&] {
    const std::string& name = pipe.workers().front().name;
    ::kill(std::stoi(name.substr(name.rfind(' '))), SIGKILL);
  };
  train_to(pipe, 2);
  pipe.checkpoint();
  kill_a_stage();
  train_to(pipe, 3);
  EXPECT_TRUE(same_weights(pipe.weights(), expected));

  write_file(folder / "base", "");
  kill_a_stage();
  EXPECT_ERROR(train_to(pipe, 4), NodeError,
               "needs its frozen weight 'l2.linear.weight' from base");
}

TEST(Manifest, NamesQuantizedTypes) {
  pipeline::CheckpointManifest manifest{.source = "base"};
  manifest.entries = {{{"held", "", DType::q8, {2, 1}}, "1"}};
  manifest.sourced = {{{"left out", "", DType::q4, {2, 1}}, "2"}};
  const auto parsed = pipeline::CheckpointManifest::parse(manifest.text());
  EXPECT_EQ(parsed.entries.at(0).item.dtype, DType::q8);
  EXPECT_EQ(parsed.sourced.at(0).item.dtype, DType::q4);
}

}  // namespace
}  // namespace troupe::test
