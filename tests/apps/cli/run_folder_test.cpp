// --out holds the files of one run, however that ends.

#include <csignal>

#include <gmock/gmock.h>

#include "cli.hpp"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class RunFolder : public testing::Test {
 protected:
  Words train(const std::string& flags, const fs::path& model = reference_gpt2()) const {
    return words("train --stages 1 --batch 4 --seq 8 " + flags,
                 {"--model", model, "--data", data, "--out", out});
  }

  /// Returns the last step that it took.
  int64_t stop_with(int signal, Words arguments) const {
    const fs::path metrics = folder / "metrics";
    write_file(metrics, "");
    arguments.insert(arguments.end(), {"--steps", "100000000", "--metrics", metrics});
    Process driver = start_troupe(arguments);
    EXPECT_TRUE(eventually([&] { return file_size(metrics) > 0 || !is_running(driver.pid()); }));
    driver.signal(signal);
    EXPECT_EQ(driver.wait(), 128 + signal) << driver.err();
    return signal == SIGKILL ? 0 : read_json_lines(metrics).back().at("step").get<int64_t>();
  }

  std::set<std::string> files() const {
    std::set<std::string> names;
    for (const fs::path& path : fs::directory_iterator(out)) names.insert(path.filename());
    return names;
  }

  TempDir folder;
  fs::path out = folder / "out";
  fs::path data = reference_gpt2() / "tokens.bin";
};

TEST_F(RunFolder, CtrlCSavesTheModelOfTheLastStep) {
  const std::string steady = "--warmup 0 --lr 1e-3 --min-lr 1e-3";
  const int64_t last = stop_with(SIGINT, train(steady));
  EXPECT_EQ(run_troupe({"generate", "--model", out, "--prompt", "A"}).status, 0);
  const std::string stopped = read_file(out / "model.safetensors");
  troupe_json(train(fmt::format("{} --overwrite --steps {}", steady, last)));
  EXPECT_TRUE(read_file(out / "model.safetensors") == stopped);
}

TEST_F(RunFolder, CtrlCSavesAnAdapterInPlaceOfAnEarlierModel) {
  troupe_json(train("--steps 1"));
  stop_with(SIGTERM, train("--overwrite --lora-rank 2"));
  EXPECT_THAT(files(), testing::Not(testing::Contains("model.safetensors")));
  troupe_json({"merge", "--model", out, "--out", folder / "merged"});
}

TEST_F(RunFolder, KilledOverwriteLeavesNothingOfTheEarlierRun) {
  troupe_json(train("--steps 1"));
  write_file(out / "notes.txt", "mine");
  stop_with(SIGKILL, train("--overwrite"));
  EXPECT_THAT(files(),
              testing::ElementsAre("checkpoints", "history.jsonl", "notes.txt", "settings.toml"));
  EXPECT_THAT(read_file(out / "settings.toml"), HasSubstr("steps = 100000000"));
}

TEST_F(RunFolder, OverwriteThatCannotStartRemovesNothing) {
  troupe_json(train("--steps 1"));
  const std::set before = files();
  EXPECT_EQ(run_troupe(train("--overwrite --balance 1,1")).status, 2);
  EXPECT_EQ(files(), before);
}

TEST_F(RunFolder, ModelThatIsTunedInPlaceSurvivesAKillAndResumesAfterCtrlC) {
  troupe_json(train("--steps 1"));
  const std::string start = read_file(out / "model.safetensors");
  stop_with(SIGKILL, train("--overwrite", out));
  EXPECT_TRUE(read_file(out / "model.safetensors") == start);
  const int64_t last = stop_with(SIGINT, train("--overwrite", out));
  EXPECT_THAT(run_troupe(train(fmt::format("--resume --steps {}", last + 2), out)).err,
              HasSubstr("trained 2 steps"));
}

TEST_F(RunFolder, ModelThatLinksIntoTheFolderSurvivesAKill) {
  troupe_json(train("--steps 1"));
  fs::create_directory(folder / "links");
  for (const char* name : {"config.json", "model.safetensors"}) {
    fs::create_symlink(out / name, folder / "links" / name);
  }
  stop_with(SIGKILL, train("--overwrite", folder / "links"));
  EXPECT_TRUE(exists(folder / "links/model.safetensors"));
}

TEST_F(RunFolder, StrayFileIsNoCheckpointToResume) {
  troupe_json(train("--steps 1"));
  fs::remove_all(out / "checkpoints");
  write_file(out / "checkpoints/.DS_Store", "");
  expect_one_line(train("--steps 2 --resume"), 2, "holds an earlier model");
}

TEST_F(RunFolder, MergeLeavesAnotherRunsFolderAlone) {
  troupe_json(train("--steps 1 --lora-rank 2"));
  fs::rename(out, folder / "adapter");
  troupe_json(train("--steps 1"));
  expect_one_line({"merge", "--model", folder / "adapter", "--out", out, "--overwrite"}, 2,
                  "holds a training run");
}

TEST_F(RunFolder, DraftsOfAKilledRunAreRemovedByTheNext) {
  troupe_json(train("--steps 1"));
  write_file(out / "film.20260101.part", "not ours");
  const std::set before = files();
  for (const char* name : {"model.safetensors", "adapter_config.json", "report.html"}) {
    write_file(out / fmt::format("{}.0123abcd.part", name), "half");
  }
  troupe_json(train("--steps 2 --resume"));
  EXPECT_EQ(files(), before);
}

TEST_F(RunFolder, EndOnTheCommandLineReplacesTheSavedOne) {
  troupe_json(train("--steps 1"));
  const auto resumed = [&](const std::string& flags) {
    return words("train --resume " + flags, {"--config", out / "settings.toml", "--out", out});
  };
  EXPECT_THAT(run_troupe(resumed("--epochs 2")).err, testing::Not(HasSubstr("trained 0 steps")));
  expect_one_line(resumed("--epochs 1"), 2, "past --epochs 1");
  EXPECT_THAT(run_troupe(resumed("--steps 500")).err, HasSubstr("500 steps with batches"));
}

}  // namespace
}  // namespace troupe::test
