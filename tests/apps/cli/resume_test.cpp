// `troupe train` with its checkpoints.

#include <csignal>

#include <gmock/gmock.h>

#include "cli.hpp"
#include "support/expect.hpp"
#include "troupe/pipeline/recovery.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

Words tiny_run(const fs::path& out, const std::string& flags,
               const fs::path& data = reference_gpt2() / "tokens.bin") {
  return words("train --batch 4 --seq 8 " + flags,
               {"--model", reference_gpt2(), "--data", data, "--out", out});
}

TEST(Resume, CtrlCAndSigtermCheckpointAndAnotherLayoutEndsTheSame) {
  const TempDir folder;
  const std::string recipe = "--steps 100000000 --dropout 0.1 ";
  const fs::path metrics = folder / "metrics";
  for (const int signal : {SIGINT, SIGTERM}) {
    const std::string layout =
        signal == SIGINT ? "--stages 1 --replicas 2 --microbatches 4" : "--stages 2 --resume";
    write_file(metrics, "");
    Process driver =
        start_troupe(tiny_run(folder / "run", recipe + layout + " --metrics " + metrics.string()));
    ASSERT_TRUE(eventually([&] { return fs::file_size(metrics) > 0; })) << driver.err();
    driver.signal(signal);
    driver.signal(signal);  // As `timeout` does.
    EXPECT_EQ(driver.wait(), 128 + signal);
    const int64_t last = read_json_lines(metrics).back()["step"];
    EXPECT_THAT(driver.err(), HasSubstr(fmt::format("can be resumed from {}/checkpoints/step-{:08}",
                                                    (folder / "run").string(), last)));
    EXPECT_THAT(driver.err(), HasSubstr("2 replicas of"));
  }

  const nlohmann::json last = read_json_lines(metrics).back();
  write_file(metrics, "");
  const Process straight = start_troupe(
      tiny_run(folder / "other",
               recipe + "--stages 1 --replicas 2 --microbatches 4 --metrics " + metrics.string()));
  const std::string line =
      fmt::format(R"({{"step":{},"loss":{},)", last["step"].dump(), last["loss"].dump());
  EXPECT_TRUE(eventually([&] { return read_file(metrics).find(line) != std::string::npos; }))
      << line;
}

TEST(Resume, ChangedDataOrAChangedModelIsRefusedByName) {
  const TempDir folder;
  const fs::path out = folder / "run";
  ASSERT_EQ(run_troupe(tiny_run(out, "--steps 2")).status, 0);
  const auto refused = [&](const Words& changes, const std::string& cause) {
    Words all = tiny_run(out, "--steps 4 --resume");
    all.insert(all.end(), changes.begin(), changes.end());
    expect_one_line(all, 2, cause);
  };
  std::string tokens = read_file(reference_gpt2() / "tokens.bin");
  tokens[tokens.size() - 2] ^= 1;
  write_file(folder / "changed.bin", tokens);
  expect_one_line(tiny_run(out, "--steps 4 --resume", folder / "changed.bin"), 2,
                  "'--data' has changed");
  refused({"--seq", "4"}, "'--seq' has changed, from 8 to 4");
  refused({"--model", out}, "'--model' has changed");
  fs::copy(reference_gpt2(), folder / "model");
  patch_json(folder / "model/config.json", {{"activation_function", "relu"}});
  refused({"--model", folder / "model"}, "'the model's activation' has changed");
  patch_json(folder / "model/config.json",
             {{"activation_function", "gelu_new"}, {"scale_attn_weights", false}});
  refused({"--model", folder / "model"}, "'the model's attention scale' has changed");
  expect_one_line(tiny_run(out, "--steps 4"), 2, "pass --resume or --overwrite");

  const Outcome longer = run_troupe(tiny_run(out, "--steps 5 --resume"));
  EXPECT_THAT(longer.err, HasSubstr("trained 3 steps"));
}

TEST(Resume, KeepsTheRecipeThatItIsNotToldAgain) {
  const TempDir folder;
  const std::string recipe = "--lr 0.02 --warmup 1 --beta2 0.5 --clip 0.1 --steps 6";
  ASSERT_EQ(run_troupe(tiny_run(folder / "straight", recipe)).status, 0);
  ASSERT_EQ(run_troupe(tiny_run(folder / "run", recipe + " --max-time 1e-6")).status, 0);
  EXPECT_THAT(
      run_troupe(tiny_run(folder / "run", "--resume --metrics /dev/full")).err,
      testing::AllOf(HasSubstr("trained 5 steps"), HasSubstr("goes on without its metrics")));
  EXPECT_TRUE(read_file(folder / "run/model.safetensors") ==
              read_file(folder / "straight/model.safetensors"));
  EXPECT_THAT(read_file(folder / "run/settings.toml"), HasSubstr("lr = 0.02\n"));
  expect_one_line(tiny_run(folder / "run", "--resume --steps 4"), 2, "at step 6 already");
}

TEST(Resume, KeepsMuonOnAnotherSplitAndRefusesAnotherOptimizer) {
  const TempDir folder;
  const std::string recipe = "--optimizer muon --momentum 0.8 --lr 0.01 --steps 4 --stages 1";
  ASSERT_EQ(run_troupe(tiny_run(folder / "straight", recipe)).status, 0);
  ASSERT_EQ(run_troupe(tiny_run(folder / "run", recipe + " --max-time 1e-6")).status, 0);
  expect_one_line(tiny_run(folder / "run", "--resume --optimizer adamw"), 2,
                  "has --optimizer muon");
  EXPECT_THAT(run_troupe(tiny_run(folder / "run", "--resume --stages 2")).err,
              HasSubstr("trained 3 steps"));
  EXPECT_TRUE(read_file(folder / "run/model.safetensors") ==
              read_file(folder / "straight/model.safetensors"));
  EXPECT_THAT(read_file(folder / "run/settings.toml"), HasSubstr("optimizer = \"muon\"\n"));
  expect_one_line(tiny_run(folder / "other", "--momentum 0.8"), 2, "add --optimizer muon");

  // Only the matrices within blocks have Muon's state.
  const auto manifest =
      nlohmann::json::parse(read_file(folder / "run/checkpoints/step-00000004/manifest.json"));
  int matrices = 0;
  for (const nlohmann::json& item : manifest.at("contents").at("tensors")) {
    if (item.at("slot").get<std::string>().empty()) continue;
    const std::string name = item.at("name");
    const bool is_hidden = name.find(".h.") != std::string::npos && item.at("shape").size() == 2;
    EXPECT_EQ(item.at("slot") == "momentum", is_hidden) << name;
    matrices += is_hidden ? 1 : 0;
  }
  EXPECT_GE(matrices, 4);
}

TEST(Resume, ARunThatOnlyTheClockEndsStaysOne) {
  const TempDir out;
  ASSERT_EQ(run_troupe(tiny_run(out.path(), "--max-time 1e-6")).status, 0);
  EXPECT_THAT(run_troupe(tiny_run(out.path(), "--resume")).err, HasSubstr("trained 1 step in"));
  EXPECT_THAT(read_file(out / "settings.toml"), testing::Not(HasSubstr("out =")));
}

// tests/reference/checkpoint-v1 is never remade: every later version must open it.
TEST(Resume, TheFirstFormatStillOpens) {
  const TempDir folder;
  fs::copy(reference("checkpoint-v1"), folder.path(), fs::copy_options::recursive);
  const Outcome outcome = run_troupe(
      words("train --batch 4 --seq 8 --steps 6 --warmup 0 --lr 0.01 --min-lr 0.01 --resume",
            {"--model", folder / "model", "--data", folder / "text.txt", "--out", folder / "run"}));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("trained 3 steps"));
  const Weights actual = read_safetensors(folder / "run/model.safetensors");
  for (const auto& [name, expected] : read_safetensors(folder / "after-step-6.safetensors")) {
    if (name.ends_with("c_attn.bias")) continue;  // The keys' part moves by rounding errors alone.
    EXPECT_TRUE(close(actual.at(name).read(), expected.read(), 1e-3, 1e-4)) << name;
  }
}

// tests/reference/chat-run-v1 is never remade either. It is an adapter's run on padded records,
// stopped at step 88 of the 1000 that were then the default. The figures are those of the same run
// left alone.
TEST(Resume, AChatRunOfTheFirstReleaseGoesOnWithItsOwnSettings) {
  const TempDir folder;
  fs::copy(reference("chat-run-v1"), folder.path(), fs::copy_options::recursive);
  fs::copy(reference("qwen2"), folder / "model");
  write_file(folder / "model/tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
  // That release knew neither splits nor these keys, so they change nothing in its run.
  std::string chats;
  for (nlohmann::json record : read_json_lines(folder / "chats.jsonl")) {
    record["system"] = "Be brief.";
    if (record.contains("messages")) record["messages"].back()["reasoning_content"] = "Hm.";
    chats += record.dump() + "\n";
  }
  write_file(folder / "set/test.jsonl", chats);
  const auto resume = [&](const std::string& flags) {
    return run_troupe(
        words("train --resume " + flags,
              {"--config", folder / "run/settings.toml", "--model", folder / "model", "--data",
               folder / "set", "--out", folder / "run", "--metrics", folder / "metrics"}));
  };
  // The second resume reads a checkpoint of today's.
  for (const auto& [step, loss] : {std::pair(89, 6.514436), {90, 6.465687}}) {
    const Outcome outcome = resume("--max-time 1e-6");
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, testing::AllOf(HasSubstr("1000 steps with batches of 12"),
                                            testing::Not(HasSubstr("warning"))));
    const nlohmann::json last = read_json_lines(folder / "metrics").back();
    EXPECT_EQ(last.at("step"), step);
    EXPECT_NEAR(last.at("loss"), loss, 1e-5);
    EXPECT_NEAR(last.at("lr"), step * 2e-6, 1e-12);
    // That release's checkpoint holds the frozen weights, in f32. Today's refer to them.
    EXPECT_THAT(peek_checkpoint(folder / "run/checkpoints").value().sourced,
                testing::Contains("model.embed_tokens.weight"));
  }
}

TEST(Resume, AFullDiskIsAClearErrorAndKeepsTheLastGoodCheckpoint) {
  const TempDir folder;
  const auto on_small_disk = [&](const std::string& script) {
    Words arguments{"--map-root-user",
                    "--mount",
                    "sh",
                    "-c",
                    R"(disk=$1; shift; mount -t tmpfs -o size=8m none "$disk" || exit; )" + script,
                    "sh",
                    folder.path(),
                    troupe_program()};
    std::ranges::copy(tiny_run(folder / "run", "--checkpoint-every 5"),
                      std::back_inserter(arguments));
    Process shell("/usr/bin/unshare", arguments);
    return Outcome{shell.wait(), shell.out(), shell.err()};
  };
  if (on_small_disk("true").status != 0) GTEST_SKIP() << "no mount namespace can be made here";

  const Outcome crowded = on_small_disk(R"(head -c 8100k /dev/zero >"$disk/other"; "$@")");
  EXPECT_EQ(crowded.status, 2);
  EXPECT_THAT(crowded.err, HasSubstr("has room for 0 MiB"));

  const Outcome filled = on_small_disk(R"(
      "$@" --steps 100000000 & run=$!
      until ls "$disk"/run/checkpoints/*0/manifest.json >/dev/null 2>&1; do sleep 0.01; done
      while kill -0 $run 2>/dev/null; do cat /dev/zero >>"$disk/other" 2>/dev/null; sleep 0.01; done
      wait $run; echo "status $?"
      rm "$disk/other"; "$@" --steps 100000000 --max-time 0.01s --resume)");
  EXPECT_EQ(filled.out, "status 1\n");
  EXPECT_THAT(filled.err, HasSubstr("No space left on device; the run can be resumed from"));
  EXPECT_THAT(filled.err, testing::Not(HasSubstr("damaged")));
  EXPECT_THAT(filled.err, HasSubstr("resuming from"));
  EXPECT_EQ(filled.status, 0);
}

}  // namespace
}  // namespace troupe::test
