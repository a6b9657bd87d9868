// What `troupe train` tells of a run: its summary, trace, report and warnings.

#include <map>

#include <gmock/gmock.h>

#include "cli.hpp"

namespace troupe::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

TEST(Trace, HasEveryJobOnACommonClockAndAnArrowForEveryMessage) {
  const TempDir folder;
  // Where the system allows it, the second node's clock is a day ahead.
  const Words shifted{"--map-root-user", "--time",       "--monotonic=86400",
                      "--fork",          "--kill-child", troupe_program()};
  const bool can_shift =
      Process("/usr/bin/unshare", words("--map-root-user --time --fork true")).wait() == 0;
  const Process first = start_troupe({"node"});
  Words second_words = can_shift ? shifted : Words{};
  second_words.emplace_back("node");
  const Process second(can_shift ? "/usr/bin/unshare" : troupe_program(), second_words);

  const Outcome outcome =
      run_troupe(words(fmt::format("train --nodes {},{} --steps 3 --batch 4 --seq 8 --microbatches "
                                   "4 --schedule zb-h1 --sample 0",
                                   first.address(), second.address()),
                       {"--trace", folder / "trace.json", "--metrics", folder / "metrics"}));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err,
              ContainsRegex("\n[0-9]+ tokens/s\nstage 0: [0-9.]+% idle, at most [0-9]+ MiB"));

  std::map<std::string, int> counts;
  std::map<int, double> ends;                // By track.
  std::map<std::string, double> time_spent;  // On the first track, in the last step.
  std::map<int64_t, double> arrow_starts;
  const nlohmann::json trace = read_json(folder / "trace.json");
  for (const nlohmann::json& event : trace["traceEvents"]) {
    const std::string phase = event["ph"];
    ++counts[phase + " " + event["name"].get<std::string>()];
    if (phase == "M") continue;
    const double time = event["ts"];
    EXPECT_TRUE(time > -1e6 && time < 300e6) << event;
    if (phase == "s") arrow_starts[event["id"]] = time;
    EXPECT_TRUE(phase != "f" || time > arrow_starts.at(event["id"]) - 50'000) << event;
    if (phase != "X") continue;
    EXPECT_NEAR(time, ends.try_emplace(event["pid"], time).first->second, 0.01)
        << "a gap or an overlap";
    ends[event["pid"]] = time + event["dur"].get<double>();
    if (event["pid"] != 1 || event["args"]["step"] != 3) continue;
    time_spent[event["name"] == "idle" ? "idle" : "busy"] += event["dur"].get<double>();
  }
  EXPECT_EQ(counts["X forward"], 3 * 4 * 2);
  EXPECT_EQ(counts["X input gradient"] + counts["X backward"], 3 * 4 * 2);
  EXPECT_EQ(counts["X weight gradient"], counts["X input gradient"]);
  for (const std::string phase : {"b", "e", "s", "f"}) {
    EXPECT_EQ(counts[phase + " activations"], 3 * 4);
    EXPECT_EQ(counts[phase + " gradients"], 3 * 4);
  }
  EXPECT_NEAR(read_json_lines(folder / "metrics").back()["idle"][0],
              time_spent["idle"] / (time_spent["idle"] + time_spent["busy"]), 1e-3);
}

TEST(Report, CoversAResumedRunAndKeepsAUsersTextAsText) {
  const TempDir folder;
  const std::filesystem::path out = folder / "<script>\"run\" & 'more'";
  const std::filesystem::path data = folder / "<img src=x onerror=alert(1)>.txt";
  write_file(data, std::string(2000, 'a'));
  const Words first = words("train --steps 3 --batch 2 --seq 8 --val-fraction 0.1 --stages 2",
                            {"--data", data, "--out", out});
  ASSERT_EQ(run_troupe(first).status, 0);
  write_file(out / "history.jsonl", read_file(out / "history.jsonl") + std::string(20'000, '[') +
                                        "\n{\"step\":\"x\"}\n{\"step\":4,\"lo\n");
  const Outcome resumed = run_troupe(
      {"train", "--config", out / "settings.toml", "--out", out, "--resume", "--steps", "5"});
  ASSERT_EQ(resumed.status, 0) << resumed.err;

  const std::string page = read_file(out / "report.html");
  EXPECT_THAT(page, testing::AllOf(Not(HasSubstr("<script")), Not(HasSubstr("<img")),
                                   Not(HasSubstr("http:")), Not(HasSubstr("https:"))));
  EXPECT_THAT(page, HasSubstr("&#60;img src=x onerror=alert(1)&#62;.txt"));
  EXPECT_THAT(page, HasSubstr("<dt>Steps</dt><dd>5</dd>"));
  EXPECT_THAT(page, ContainsRegex("<polyline class=\"k0\" points=\"([0-9.,]+ ){5}\""));
  EXPECT_THAT(page, ContainsRegex("<polyline class=\"k1\" points=\"([0-9.,]+ ){2}\""));
  EXPECT_THAT(page, HasSubstr("<title>forward of microbatch 0 on partition 1"));
  EXPECT_THAT(page, HasSubstr("<td>resuming from"));
}

TEST(Report, ResumingAFinishedRunLosesNothing) {
  const TempDir folder;
  const auto run = [&](const std::string& flags) {
    const Outcome outcome =
        run_troupe(words("train --batch 2 --seq 8 --sample 0 " + flags,
                         {"--out", folder / "run", "--trace", folder / "trace.json"}));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
  };
  const auto page_from = [&](std::string_view first, std::string_view last) {
    const std::string page = read_file(folder / "run/report.html");
    const size_t begin = page.find(first);
    return page.substr(begin, page.find(last, begin) - begin);
  };
  const auto kept = [&] {
    return Words{read_file(folder / "trace.json"), read_file(folder / "run/settings.toml"),
                 page_from("<dl>", "</dl>"), page_from("<h2>Timeline", "<h2>Recoveries"),
                 page_from("<h2>Settings", "</html>")};
  };
  run("--steps 2 --stages 2");
  const Words before = kept();
  for (int time = 0; time < 2; ++time) {
    run("--resume --stages 1");
    EXPECT_EQ(kept(), before);
  }

  run("--resume --stages 1 --steps 3");
  EXPECT_NO_THROW(read_json_lines(folder / "run/history.jsonl"));
  EXPECT_THAT(read_json(folder / "trace.json").dump(),
              testing::AllOf(HasSubstr("\"step\":3"), Not(HasSubstr("\"step\":2"))));
  EXPECT_THAT(page_from("<h2>Timeline", "<h2>Recoveries"), Not(HasSubstr("partition 1")));
}

TEST(Report, ALongRunsCurvesStaySmall) {
  const TempDir out;
  const std::string run =
      "train --batch 1 --seq 4 --sample 0 --resume --out " + out.path().string();
  ASSERT_EQ(run_troupe(words(run + " --steps 1")).status, 0);
  std::string lines;
  for (int step = 1; step <= 5000; ++step) {
    lines += fmt::format(R"({{"step":{0},"loss":{0},"tokens_per_s":1}})"
                         "\n",
                         step);
  }
  write_file(out / "history.jsonl", lines);
  ASSERT_EQ(run_troupe(words(run + " --steps 1")).status, 0);
  const std::string page = read_file(out / "report.html");
  EXPECT_THAT(page, HasSubstr("<dt>Steps</dt><dd>5000</dd></div><div><dt>Loss</dt><dd>4996.5000"));
  EXPECT_LT(page.size(), 40'000);
}

TEST(History, ThatCannotBeWrittenGivesOneWarningAndTheRunGoesOn) {
  const TempDir out;
  const std::filesystem::path history = out / "history.jsonl";
  const auto train = [&](int steps) {
    // Blocks are 512 bytes or 1,024, so no file may grow past 2 MiB or 4.
    Words arguments{"-c", R"(trap '' XFSZ; ulimit -f 4096; exec "$@")", "sh", troupe_program()};
    std::ranges::copy(
        words(fmt::format("train --batch 1 --seq 4 --stages 1 --transport tcp --resume --steps {}",
                          steps),
              {"--model", reference_gpt2(), "--data", reference_gpt2() / "tokens.bin", "--out",
               out.path()}),
        std::back_inserter(arguments));
    Process shell("/bin/sh", arguments);
    EXPECT_EQ(shell.wait(), 0) << shell.err();
    return shell.err();
  };
  const auto expect_warning = [&](int steps, const std::string& cause) {
    const std::string err = train(steps);
    EXPECT_THAT(err, HasSubstr(fmt::format("cannot write {}: {}; the run goes on", history.string(),
                                           cause)));
    EXPECT_EQ(err.find("cannot write"), err.rfind("cannot write")) << err;
    EXPECT_THAT(read_file(out / "report.html"),
                HasSubstr(fmt::format("<dt>Steps</dt><dd>{}</dd>", steps)));
  };
  EXPECT_THAT(train(1), Not(HasSubstr("cannot write")));
  std::filesystem::resize_file(history, 5 << 20);
  expect_warning(4, "File too large");
  remove(history);
  write_file(history / "in the way", "");
  expect_warning(7, "Is a directory");
}

TEST(MemoryWarning, ComesBeforeTheStagesAllocateAndNamesAFlag) {
  const TempDir folder;
  write_file(
      folder / "config.json",
      R"({"model_type": "gpt2", "n_inner": 4000000, "n_embd": 2, "n_head": 1, "n_layer": 1})");
  write_file(folder / "text.txt", std::string(300'000, 'a'));
  {
    const Process doomed =
        start_troupe(words("train --stages 1 --steps 1 --batch 2048 --seq 128 --microbatches 1",
                           {"--model", folder.path(), "--data", folder / "text.txt"}));
    ASSERT_TRUE(eventually([&] { return !doomed.err().empty(); }));
    EXPECT_THAT(doomed.err(),
                ContainsRegex("^warning: the stages need about [0-9]+ MiB.*--recompute always"));
  }
  EXPECT_THAT(run_troupe(words("train --steps 1 --sample 0")).err, Not(HasSubstr("warning")));
}

}  // namespace
}  // namespace troupe::test
