#include <csignal>
#include <filesystem>

#include <gmock/gmock.h>
#include <sys/resource.h>

#include "models.hpp"
#include "stage/snapshot.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"
#include "troupe/actors/interrupt.hpp"
#include "troupe/tensor/checksum.hpp"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path& path : fs::directory_iterator(folder)) names.push_back(path.filename());
  std::ranges::sort(names);
  return names;
}

class DeviceCheckpoints : public testing::Test {
 protected:
  DeviceCheckpoints() {
    options.checkpoints = {folder.path(), 2, CheckpointOptions::Earlier::resume};
    options.on_event = log.listener();
  }

  Weights run_to(int64_t steps, int stages = 2, const ModelSpec& model = eventful_net()) const {
    Cluster cluster = threads_for(stages);
    Pipe pipe(cluster, model, options);
    train_to(pipe, steps);
    return snapshot(pipe.weights());
  }

  Weights straight_to(int64_t steps) const {
    return undisturbed_weights(options, [steps](Pipe& pipe) { train_to(pipe, steps); });
  }

  TempDir folder;
  EventLog log;
  PipeOptions options = device_options();
};

using Checkpoints = DeviceCheckpoints;

TEST_F(DeviceCheckpoints, AnyLayoutResumesToTheSameBitsAndTheLastTwoAreKept) {
  options.groups = {{"*.bias", optim::SGD{.lr = 0.1, .momentum = 0.9}}};
  run_to(7, 3);
  EXPECT_THAT(names_in(folder.path()), ElementsAre("step-00000004", "step-00000006"));
  options.schedule = schedules::zb_v;
  run_to(9, 2);
  EXPECT_TRUE(same_weights(run_to(12, 1), straight_to(12)));
  EXPECT_THAT(log.steps(PipeEvent::Kind::resume), ElementsAre(6, 8));
  EXPECT_THAT(log.steps(PipeEvent::Kind::checkpoint), ElementsAre(2, 4, 6, 8, 10, 12));
}

TEST_F(DeviceCheckpoints, MuonResumesToTheSameBitsInAnyLayout) {
  options.optimizer = optim::Muon{.lr = 0.02, .momentum = 0.5, .adamw = {.lr = 0.01}};
  run_to(3, 3);
  EXPECT_TRUE(same_weights(run_to(5, 2), straight_to(5)));
  EXPECT_THAT(log.steps(PipeEvent::Kind::resume), ElementsAre(2));
}

TEST_F(DeviceCheckpoints, MatricesOfManyChunksWithGapsBetweenTheirRowsComeBackWhole) {
  const ModelSpec wide{"net", Net::mlp({3, 1024, 700, 3})};
  const Weights before = run_to(2, 2, wide);
  EXPECT_TRUE(same_weights(run_to(2, 3, wide), before));
}

TEST_F(Checkpoints, CostAStageNoCopyOfItsState) {
  const auto peak = [&] {
    Cluster cluster({.stages = 1});
    Pipe pipe(cluster, {"net", Net::mlp({3, 1024, 1024, 1024, 1024, 3})}, options);
    train_to(pipe, 3);
    return pipe.memory().front().peak;
  };
  options.checkpoints.every = 1;
  const int64_t with_checkpoints = peak();
  options.checkpoints = {};
  EXPECT_LT(with_checkpoints - peak(), 10 << 20) << "the state has 36 MiB, and 8 are on their way";
}

TEST_F(Checkpoints, AnyDamageIsReportedAndTheOneBeforeIsUsed) {
  const fs::path newest = folder / "step-00000004";
  const auto change = [&](const char* file, const std::function<void(std::string&)>& how) {
    return [=] {
      std::string text = read_file(newest / file);
      how(text);
      write_file(newest / file, text);
    };
  };
  const std::vector<std::pair<std::function<void()>, std::string>> damages{
      {change("tensors.bin", [](std::string& s) { s.back() ^= 1; }), "does not match its checksum"},
      {change("tensors.bin", [](std::string& s) { s.pop_back(); }), "truncated"},
      {change("manifest.json", [](std::string& s) { s[s.find("\"updates\": 4") + 11] = '5'; }),
       "its manifest does not match its checksum"},
      {change("manifest.json", [](std::string& s) { s.resize(100); }), "not that of a checkpoint"},
      {change("manifest.json",
              [](std::string& s) {
                s = R"({"format": "troupe checkpoint", "contents": )" + std::string(100'000, '[') +
                    std::string(100'000, ']') + "}";
              }),
       "its manifest does not match its checksum"},
      {[&] { fs::remove(newest / "manifest.json"); }, "No such file"},
  };
  const Weights expected = run_to(4);
  for (const auto& [damage, cause] : damages) {
    damage();
    log.events.clear();
    EXPECT_TRUE(same_weights(run_to(4), expected));
    EXPECT_THAT(log.text(),
                testing::AllOf(HasSubstr("step-00000004 is damaged"), HasSubstr(cause)));
    EXPECT_THAT(log.steps(PipeEvent::Kind::resume), ElementsAre(2));
  }

  for (const std::string& name : names_in(folder.path()))
    write_file(folder / name / "tensors.bin", "");
  EXPECT_ERROR(run_to(4), InputError, "every checkpoint in");
  EXPECT_EQ(names_in(folder.path()).size(), 2);
}

TEST_F(Checkpoints, ALaterFormatIsRefusedAndLeftAlone) {
  run_to(2);
  const std::string contents = R"({"version":3})";
  write_file(folder / "step-00000004/manifest.json",
             fmt::format(R"({{"format":"troupe checkpoint","checksum":"{}","contents":{}}})",
                         Checksum().add(contents).text(), contents));
  EXPECT_ERROR(run_to(6), InputError, "it has format version 3");
  EXPECT_THAT(names_in(folder.path()), ElementsAre("step-00000002", "step-00000004"));
}

TEST_F(Checkpoints, AnotherRunIsRefusedByName) {
  options.checkpoints.identity = {{"corpus", "poems"}};
  run_to(2);
  EXPECT_ERROR(run_to(4, 2, {"net", Net::mlp({3, 4, 3})}), InputError,
               "'l0.linear.bias' has changed, from f32(3) to f32(4)");
  Net sturdier = decode<Net>(eventful_net().settings);
  sturdier.units[1].dropout = 0;
  EXPECT_ERROR(run_to(4, 2, {"net", sturdier}), InputError, "'model settings' has changed");
  options.checkpoints.identity = {{"corpus", "plays"}};
  EXPECT_ERROR(run_to(4), InputError, "'corpus' has changed, from poems to plays");
  options.checkpoints.identity.clear();
  options.microbatches = 3;
  run_to(2);
  EXPECT_THAT(log.text(), HasSubstr("will round differently"));
  options.seed = 8;
  EXPECT_ERROR(run_to(4), InputError, "'seed' has changed, from 7 to 8");

  options.checkpoints.earlier = CheckpointOptions::Earlier::refuse;
  EXPECT_ERROR(run_to(4), InputError, "holds an earlier run's checkpoints");
  write_file(folder / "notes.txt", "mine");
  options.checkpoints.earlier = CheckpointOptions::Earlier::overwrite;
  run_to(1);
  EXPECT_THAT(names_in(folder.path()), ElementsAre("notes.txt"));
}

TEST_F(Checkpoints, FitEndsWithOneAndRefusesOtherData) {
  const TensorDataset first(randn({20, 3}), randn({20, 3}));
  const TensorDataset second(randn({20, 3}), randn({20, 3}));
  const auto fit = [&](const std::vector<std::pair<const Dataset*, int64_t>>& phases) {
    Cluster cluster = threads_for(2);
    Pipe pipe(cluster, eventful_net(), options);
    for (const auto& [data, steps] : phases)
      pipe.fit(Loader(*data, {.batch = 5}), {.steps = steps});
  };
  fit({{&first, 3}});
  EXPECT_THAT(names_in(folder.path()), ElementsAre("step-00000002", "step-00000003"));
  EXPECT_ERROR(fit({{&second, 5}}), InputError, "'first batch of data' has changed");
  fit({{&first, 3}, {&second, 5}});
  fit({{&first, 3}, {&second, 7}});
  EXPECT_THAT(log.steps(PipeEvent::Kind::resume), ElementsAre(3, 3, 5));
}

TEST_F(Checkpoints, AFolderTakesOneRunAndMustHaveRoom) {
  Cluster cluster = threads_for(1);
  {
    const Pipe pipe(cluster, eventful_net(), options);
    EXPECT_ERROR(run_to(1), InputError, "another run is writing checkpoints");
  }
  options.checkpoints.spare_bytes = int64_t{1} << 60;
  EXPECT_ERROR(run_to(1), InputError, "has room for");
  options.checkpoints.folder = "/dev/null/checkpoints";
  EXPECT_ERROR(run_to(1), InputError, "cannot keep checkpoints in");
  EXPECT_ERROR(Pipe(cluster, eventful_net()).checkpoint(), Error, "no folder");
}

TEST_F(Checkpoints, AFailedWriteIsAnErrorAndKeepsTheLastGoodOne) {
  Cluster cluster = threads_for(2);
  Pipe pipe(cluster, eventful_net(), options);
  train_to(pipe, 2);
  pipe.checkpoint();
  train_to(pipe, 3);

  rlimit usual{};
  ::getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{100, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &tight);
  const auto failure =
      throws<Error>([&] { pipe.checkpoint(); }, "File too large; the run can be resumed from " +
                                                    (folder / "step-00000002").string());
  ::setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_TRUE(failure);
  EXPECT_THAT(names_in(folder.path()), ElementsAre("step-00000002"));
  pipe.checkpoint();
  EXPECT_THAT(names_in(folder.path()), ElementsAre("step-00000002", "step-00000003"));
}

TEST_F(Checkpoints, ASignalWritesOneAndEndsTheCallersOwnLoop) {
  for (int step = 1; const int signal : {SIGTERM, SIGHUP, SIGUSR1}) {
    std::signal(signal, SIG_DFL);  // Whoever runs the tests may ignore it, as nohup does.
    Cluster cluster = threads_for(2);
    Pipe pipe(cluster, eventful_net(), options);
    train_to(pipe, step += 2);
    std::raise(signal);
    std::raise(SIGPIPE);  // The same signal has ended the reader of its output.
    EXPECT_ERROR(train_to(pipe, 99), Interrupted, fmt::format("after step {}", step));
  }
  EXPECT_TRUE(same_weights(run_to(9), straight_to(9)));
  EXPECT_THAT(log.steps(PipeEvent::Kind::resume), ElementsAre(3, 5, 7));
}

TEST(Snapshot, GivesChunksOfAMatrixWithGapsAndNothingToAnEarlierReader) {
  const Tensor padded = arange(40).view({4, 10}).slice(1, 0, 7);
  const Tensor expected = padded.clone().view({28});
  pipeline::Snapshot snapshot;
  snapshot.take(2, {{.dtype = DType::i64, .shape = padded.shape()}}, {padded});
  EXPECT_TRUE(same_bits(snapshot.read({2, 0, 0, 0, 9}), expected.slice(0, 0, 9)));
  EXPECT_FALSE(snapshot.read({1, 0, 0, 0, 28}).defined());
  EXPECT_TRUE(same_bits(snapshot.read({2, 1, 0, 9, 6}), expected.slice(0, 9, 15)));
  EXPECT_TRUE(same_bits(snapshot.read({2, 2, 0, 15, 13}), expected.slice(0, 15)));
}

}  // namespace
}  // namespace troupe::test
