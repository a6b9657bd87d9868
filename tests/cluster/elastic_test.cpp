// `troupe train` while its driver dies and its nodes change.

#include <csignal>

#include <gmock/gmock.h>

#include "harness/leash.hpp"
#include "programs.hpp"

namespace troupe::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

class ElasticJob : public testing::Test {
 protected:
  void list(const Process& first, const Process& second) const {
    write_file(folder / "nodes", fmt::format("{}\n{}\n", first.address(), second.address()));
  }

  Process train(const std::string& flags) const {
    return launch(
        fmt::format("troupe train --nodes-file {0}/nodes --out {0}/run --metrics {0}/metrics "
                    "--checkpoint-every 1000000 {1} {2}",
                    folder.path().string(), recipe, flags));
  }

  std::string status(const std::string& flags = "") const {
    Process run = launch(
        fmt::format("troupe status --nodes-file {}/nodes {}", folder.path().string(), flags));
    run.wait();
    return run.out();
  }

  /// Returns the last step that it has reported.
  int64_t kill_a_driver_at_work(const std::string& flags = "") {
    Process driver = train("--steps 300 " + flags);
    EXPECT_TRUE(leash.until([&, due = leash.step() + 20] { return leash.step() >= due; }))
        << driver.err();
    driver.signal(SIGKILL);
    driver.wait();
    leash.catch_up();
    return leash.step();
  }

  /// Returns the first step that it takes.
  int64_t run_to_end(Process& driver) {
    const int64_t last = leash.step();
    leash.until([&] { return leash.step() != last || !is_running(driver.pid()); });
    const int64_t first = leash.step();
    leash.until([&] { return !is_running(driver.pid()); });
    leash.catch_up();
    EXPECT_EQ(driver.wait(), 0) << driver.err();
    return first;
  }

  std::string recipe = fmt::format(
      "{0} --dropout 0.1 --lr 1e-3 --min-lr 1e-3 --warmup 100 --model {1} --data {1}/tokens.bin",
      tiny_steps, (source_dir() / "tests/reference/gpt2").string());
  TempDir folder;
  Leash leash{folder / "metrics"};
  std::array<Process, 2> nodes{launch("troupe node"), launch("troupe node")};
};

TEST_F(ElasticJob, AKilledDriversSuccessorGoesOnFromTheNodesMemory) {
  list(nodes[0], nodes[1]);
  const int64_t last = kill_a_driver_at_work();
  EXPECT_TRUE(
      eventually([&] { return status().find("of a stopped job's step") != std::string::npos; }));
  Process driver = train("--steps 300 --resume");
  EXPECT_GT(run_to_end(driver), last) << driver.err();
  EXPECT_TRUE(has_weights_of(folder / "run", recipe + " --steps 300"));
  EXPECT_TRUE(eventually([&] { return status().find("stopped job") == std::string::npos; }));
}

TEST_F(ElasticJob, DpoGoesOnFromThatMemoryToo) {
  recipe = fmt::format("--batch 2 --microbatches 2 --model {0}/qwen2 --data {0}/dpo/raw.jsonl",
                       (source_dir() / "tests/reference").string());
  recipe += " --lr 1e-4 --min-lr 1e-4 --warmup 0";
  list(nodes[0], nodes[1]);
  const int64_t last = kill_a_driver_at_work();
  Process driver = train("--steps 300 --resume");
  EXPECT_GT(run_to_end(driver), last) << driver.err();
  EXPECT_TRUE(has_weights_of(folder / "run", recipe + " --steps 300"));
}

TEST_F(ElasticJob, ARunWithOtherSettingsDoesNotGoOnFromThatMemory) {
  list(nodes[0], nodes[1]);
  kill_a_driver_at_work();
  Process driver = train("--steps 300 --resume --seed 5");
  EXPECT_EQ(run_to_end(driver), 1) << driver.err();
  EXPECT_TRUE(has_weights_of(folder / "run", recipe + " --steps 300 --seed 5"));
}

TEST_F(ElasticJob, StateThatALaterStartHasGoneOnWithoutIsNotTakenUp) {
  const std::array others{launch("troupe node"), launch("troupe node")};
  list(nodes[0], nodes[1]);
  Process first = train("--steps 300");
  ASSERT_TRUE(leash.until([&] { return leash.step() > 0; }));
  first.signal(SIGTERM);
  leash.until([&] { return !is_running(first.pid()); });
  leash.catch_up();
  const int64_t saved = leash.step();
  kill_a_driver_at_work("--resume");
  list(others[0], others[1]);
  Process second = train(fmt::format("--steps {} --resume --clip 0.01", saved + 2));
  run_to_end(second);
  list(nodes[0], nodes[1]);
  Process third = train("--steps 300 --resume");
  EXPECT_EQ(run_to_end(third), saved + 3) << third.err();
}

TEST_F(ElasticJob, ARunThatIsNotResumedDoesNotEither) {
  list(nodes[0], nodes[1]);
  kill_a_driver_at_work();
  Process driver = train("--steps 300 --overwrite");
  EXPECT_EQ(run_to_end(driver), 1) << driver.err();
}

TEST_F(ElasticJob, StatusAndTheReportShowJoinsMovesTrafficAndTheLimit) {
  const Process newcomer = launch("troupe node");
  list(nodes[0], nodes[1]);
  Process driver = train("--steps 1000000000");
  ASSERT_TRUE(leash.until([&] { return leash.step() >= 5; })) << driver.err();
  list(nodes[0], newcomer);
  nlohmann::json node;
  ASSERT_TRUE(leash.slowly_until([&] {
    node = nlohmann::json::parse(status("--json")).at("nodes").at(1);
    return !node.at("jobs").empty() && node["jobs"][0].contains("limit");
  })) << driver.err();
  EXPECT_EQ(node["jobs"][0].at("joins"), 1);
  EXPECT_EQ(node["jobs"][0].at("moves"), 1);
  const std::string neighbour = fmt::format("(process {})", nodes[0].pid());
  EXPECT_TRUE(std::ranges::any_of(node.at("links"), [&](const nlohmann::json& link) {
    return link.at("peer").get<std::string>().ends_with(neighbour) && link.at("sent_bytes") > 1000;
  })) << node;
  EXPECT_THAT(status(),
              AllOf(HasSubstr("SPEED LIMITED BY"), ContainsRegex("[KM]iB [^\n]*process")));

  driver.signal(SIGTERM);
  leash.until([&] { return !is_running(driver.pid()); });
  EXPECT_THAT(read_file(folder / "run/report.html"),
              AllOf(HasSubstr("has joined"), HasSubstr("moving the layers"), HasSubstr("<h2>Links"),
                    HasSubstr("The speed is limited by"), Not(HasSubstr("is lost"))));
}

}  // namespace
}  // namespace troupe::test
