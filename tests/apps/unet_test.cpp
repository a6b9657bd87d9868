// The example's U-Net has long skips and running statistics, and splitting it changes nothing.

#include <map>
#include <string>

#include <gmock/gmock.h>

#include "harness/harness.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/pipeline/chain.hpp"
#include "troupe/pipeline/pipe.hpp"
#include "troupe/tensor/ops.hpp"
#include "unet_model.hpp"

namespace troupe::test {
namespace {

constexpr unet::Settings tiny_unet{.channels = 3, .levels = 2};
constexpr int unet_steps = 3;
constexpr int unet_microbatches = 4;

using UnetState = std::map<std::string, Tensor>;

/// 9 images, so that the microbatches are uneven.
Example noisy_images(int step) {
  const UseRandomKey key(step);
  const Tensor clean = upsample(rand({9, 1, 2, 3}), {8, 12});
  return {clean + 0.2 * randn(clean.shape()), clean};
}

UnetState read_state(const Weights& weights) {
  UnetState state;
  for (const auto& [name, lazy] : weights) state[name] = lazy.read();
  return state;
}

UnetState train_unet(Cluster& cluster, PipeOptions options, int steps = unet_steps) {
  options.microbatches = unet_microbatches;
  options.loss = "mse";
  options.clip = 1;
  Pipe pipe(cluster, {"unet", tiny_unet}, options);
  for (int step = 0; step < steps; ++step) {
    const auto [noisy, clean] = noisy_images(step);
    EXPECT_TRUE(pipe.train_step(noisy, clean).applied);
  }
  return read_state(pipe.weights());
}

UnetState unsplit_unet(int steps = unet_steps) {
  Cluster cluster({.stages = 1, .in_process = true});
  return train_unet(cluster, {.schedule = schedules::gpipe}, steps);
}

void expect_same_state(const UnetState& actual, const UnetState& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected)
    EXPECT_TRUE(same_bits(actual.at(name), tensor)) << name;
}

TEST(Unet, TrainingChangesEveryWeightAndStatistic) {
  const UnetState trained = unsplit_unet();
  for (const auto& [name, start] : unsplit_unet(0))
    EXPECT_FALSE(equal(trained.at(name), start)) << name;
  EXPECT_EQ(trained.at("middle.0.norm.num_batches_tracked").item(), unet_steps);
}

TEST(Unet, StateIsBitIdenticalUnderEveryScheduleStageCountAndRecomputeMode) {
  ASSERT_GE(unet::make_model(tiny_unet).layers.size(), 8);
  const UnetState expected = unsplit_unet();
  for (int stages = 1; stages <= 4; ++stages) {
    Cluster cluster({.stages = stages, .in_process = true});
    for (const auto& [name, schedule] : schedules::all()) {
      for (const Recompute mode : {Recompute::never, Recompute::except_last, Recompute::always}) {
        SCOPED_TRACE(fmt::format("{} on {} stages, recompute mode {}", name, stages,
                                 static_cast<int>(mode)));
        expect_same_state(train_unet(cluster, {.schedule = schedule, .recompute = mode}), expected);
      }
    }
  }
}

TEST(Unet, StateIsBitIdenticalAcrossProcesses) {
  const UnetState expected = unsplit_unet();
  Cluster cluster({.stages = 3});
  for (const auto& [name, schedule] : schedules::all()) {
    SCOPED_TRACE(name);
    expect_same_state(train_unet(cluster, {.schedule = schedule}), expected);
  }
}

TEST(DeviceUnet, StateInBf16IsBitIdenticalWhenSplitAndReplayed) {
  PipeOptions options{.precision = Precision::bf16};
  if (test_device().is_cuda()) options.devices = Devices::all_gpus();
  Cluster one({.stages = 1, .in_process = true});
  const UnetState expected = train_unet(one, options, 2);
  Cluster two({.stages = 2, .in_process = true});
  options.graphs = true;
  for (const char* name : {"1f1b", "zb-v"}) {
    SCOPED_TRACE(name);
    options.schedule = schedules::find(name);
    expect_same_state(train_unet(two, options, 2), expected);
  }
}

// Only the first BatchNorm's input is the same whether or not the batch is split.
TEST(Unet, RunningStatisticsAreThoseOfTheWholeBatch) {
  Chain whole(unet::make_model(tiny_unet));
  whole.forward(noisy_images(0).input);
  const UnetState expected = read_state(whole.weights());
  const UnetState actual = unsplit_unet(1);
  for (const char* name : {"encode0.0.norm.running_mean", "encode0.0.norm.running_var"}) {
    EXPECT_TRUE(close(actual.at(name), expected.at(name), 1e-6, 1e-8)) << name;
  }
}

/// Runs the program on files of its own. zlib reads those that are not gzipped as they are.
class UnetProgram : public testing::Test {
 protected:
  /// 5 gray images, under a header that says how many there are.
  static std::string image_file(char count) {
    const std::string header{0, 0, 8, 3, 0, 0, 0, count, 0, 0, 0, 28, 0, 0, 0, 28};
    return header + std::string(size_t{5} * 28 * 28, 100);
  }

  Process start(std::vector<std::string> flags = {}) const {
    flags.insert(flags.end(), {"--data", folder.path(), "--picture", picture, "--steps", "2",
                               "--batch", "5", "--channels", "2"});
    return {std::filesystem::read_symlink("/proc/self/exe").parent_path() / "unet", flags};
  }

  void expect_refusal(const std::string& reason) const {
    Process program = start();
    EXPECT_EQ(program.wait(), 2);
    EXPECT_THAT(program.err(), testing::HasSubstr(train.string() + ": " + reason));
    EXPECT_THAT(program.err(), testing::HasSubstr("dataset-fashion-mnist"));
  }

  TempDir folder;
  std::filesystem::path train = folder / "train-images-idx3-ubyte.gz";
  std::filesystem::path picture = folder / "out.png";
};

TEST_F(UnetProgram, TrainsOnThreeStagesAndWritesAPicture) {
  write_file(train, image_file(5));
  write_file(folder / "t10k-images-idx3-ubyte.gz", image_file(5));
  Process program = start();
  ASSERT_EQ(program.wait(), 0) << program.err();
  EXPECT_THAT(program.out(), testing::HasSubstr("stages: 3;"));
  EXPECT_THAT(program.out(), testing::HasSubstr("PSNR of 5 test images"));
  EXPECT_THAT(read_file(folder / "out.png"), testing::StartsWith("\x89PNG"));
}

TEST_F(UnetProgram, PictureThatCannotBeWrittenIsRefusedBeforeTraining) {
  write_file(train, image_file(5));
  write_file(folder / "t10k-images-idx3-ubyte.gz", image_file(5));
  for (const std::filesystem::path& bad : {folder / "missing/out.png", folder.path()}) {
    picture = bad;
    Process program = start();
    EXPECT_EQ(program.wait(), 2);
    EXPECT_THAT(program.err(), testing::HasSubstr("cannot write " + bad.string()));
    EXPECT_EQ(program.out(), "");
  }
}

using DeviceUnetProgram = UnetProgram;

TEST_F(DeviceUnetProgram, TakesADeviceAPrecisionAndGraphs) {
  write_file(train, image_file(5));
  write_file(folder / "t10k-images-idx3-ubyte.gz", image_file(5));
  Process program =
      start({"--device", to_string(test_device()), "--precision", "bf16", "--graphs"});
  ASSERT_EQ(program.wait(), 0) << program.err();
  EXPECT_THAT(program.out(),
              testing::HasSubstr(test_device().is_cuda() ? "stages: 1;" : "stages: 3;"));
  EXPECT_THAT(read_file(folder / "out.png"), testing::StartsWith("\x89PNG"));

  Process refused = start({"--device", "cuda:999"});
  EXPECT_EQ(refused.wait(), 2);
  EXPECT_THAT(refused.err(), testing::MatchesRegex("[^\n]*cuda[^\n]*\n"));
}

TEST_F(UnetProgram, MissingOrDamagedDataIsRefusedWithThePackagesName) {
  expect_refusal("No such file");
  write_file(train, "<html>This is some other file</html>");
  expect_refusal("it does not hold images of 28 by 28 pixels");
  write_file(train, image_file(0));
  expect_refusal("it claims 0 images");
  for (const int count : {4, 6}) {
    write_file(train, image_file(static_cast<char>(count)));
    expect_refusal("it is damaged");
  }

  // A gzip header, and then one uncompressed block: its length, 0x0f60, and that inverted.
  const std::string gzip("\x1f\x8b\x08\0\0\0\0\0\0\x03\x01\x60\x0f\x9f\xf0", 15);
  for (const char* trailer : {"", "wrongsum"}) {
    write_file(train, gzip + image_file(5) + trailer);
    expect_refusal("it is damaged");
  }
}

}  // namespace
}  // namespace troupe::test
