// A job between hosts whose packets are dropped for a while.

#include <thread>

#include <gmock/gmock.h>

#include "harness/leash.hpp"
#include "hosts.hpp"
#include "programs.hpp"

namespace troupe::test {
namespace {

class CutLink : public Hosts {
 protected:
  void begin_job() {
    run("desk", "troupe keygen keys");
    for (const char* host : {"one", "two"}) {
      std::filesystem::copy(work("desk") / "keys", work(host) / "keys");
      start(host, "troupe node --listen 0.0.0.0:7001" + common).address();
    }
    leash.emplace(work("desk") / "metrics");
    driver = &start("desk",
                    "troupe train --nodes 10.0.0.1:7001,10.0.0.2:7001 --out run "
                    "--checkpoint-every 7 --metrics metrics " +
                        job + common);
    advance(10);
  }

  void advance(int64_t steps) {
    const int64_t due = leash->step() + steps;
    ASSERT_TRUE(leash->until([&] { return leash->step() >= due; })) << driver->err();
  }

  /// Slowly, so that the job does not end while something is waited for.
  void advance_until_said(const std::string& words) {
    const auto is_said = [&] { return driver->err().find(words) != std::string::npos; };
    leash->until([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      return is_said() || !is_running(driver->pid());
    });
    ASSERT_TRUE(is_said()) << words << " is not in:\n" << driver->err();
  }

  /// From the last time that the driver said where the stages are.
  std::string last_words() const {
    const std::string log = driver->err();
    return log.substr(log.rfind("stage 0 is on"));
  }

  void expect_undisturbed_end() {
    EXPECT_TRUE(leash->until([&] { return !is_running(driver->pid()); }));
    ASSERT_EQ(driver->wait(), 0) << driver->err();
    EXPECT_TRUE(has_weights_of(work("desk") / "run", job));
  }

  const std::string common = " --credentials keys --patience 2";
  const std::string job =
      fmt::format("{0} --dropout 0.1 --steps 160 --model {1} --data {1}/tokens.bin", tiny_steps,
                  (source_dir() / "tests/reference/gpt2").string());
  std::optional<Leash> leash;
  Process* driver = nullptr;
};

TEST_F(CutLink, NodeThatIsCutOffIsLeftBehindAndThenTakenBack) {
  ASSERT_NO_FATAL_FAILURE(begin_job());
  cut("two", "one");
  cut("two", "desk");
  ASSERT_NO_FATAL_FAILURE(advance_until_said("going on from step"));
  ASSERT_NO_FATAL_FAILURE(advance(40));
  EXPECT_THAT(last_words(), testing::Not(testing::HasSubstr("10.0.0.2")));

  mend_all();
  ASSERT_NO_FATAL_FAILURE(advance_until_said("node 10.0.0.2:7001 is back"));
  expect_undisturbed_end();
  EXPECT_THAT(last_words(), testing::HasSubstr("stage 1 is on"));
}

TEST_F(CutLink, JobEndsThoughTwoNodesNeverReachEachOtherAgain) {
  ASSERT_NO_FATAL_FAILURE(begin_job());
  cut("one", "two");
  expect_undisturbed_end();
  EXPECT_THAT(driver->err(), testing::HasSubstr("going on from step"));
}

}  // namespace
}  // namespace troupe::test
