// One run of `troupe train` through a seeded series of faults. TROUPE_TEST_SEED chooses another
// series, and TROUPE_CHAOS_FAULTS a longer one.

#include "harness/chaos.hpp"

#include <algorithm>
#include <csignal>
#include <random>

#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include "cli.hpp"
#include "harness/leash.hpp"

namespace troupe::test {
namespace {

class ChaoticRun {
 public:
  static constexpr int64_t steps_per_fault = 100;

  ChaoticRun(uint64_t seed, Words recipe) : dice_(seed), recipe_(std::move(recipe)), nodes_(3) {
    for (auto& node : nodes_) node.emplace(troupe_program(), words("node --patience 2"));
    for (const auto& node : nodes_) addresses_.push_back(to_string(node->address()));
    start_driver(false);
  }

  void suffer(int fault) {
    const int64_t due = std::max(leash_.step(), fault * steps_per_fault) + 1 + roll(10);
    ASSERT_TRUE(leash_.until([&] { return leash_.step() >= due; })) << driver_->err();
    // Each round has every kind, in an order of its own.
    if (fault % std::ssize(kinds_) == 0) std::ranges::shuffle(kinds_, dice_);
    (this->*kinds_[fault % kinds_.size()])();
  }

  std::string finish() {
    EXPECT_TRUE(leash_.until([&] { return !is_running(driver_->pid()); }));
    EXPECT_EQ(driver_->wait(), 0) << driver_->err();
    return read_file(folder_ / "run/model.safetensors");
  }

 private:
  int roll(int sides) { return std::uniform_int_distribution(0, sides - 1)(dice_); }
  int64_t said(std::string_view words) const { return occurrences(driver_->err(), words); }

  /// On the test's own nodes, or on from one to three that the driver starts.
  void start_driver(bool locally) {
    is_local_ = locally;
    Words arguments = recipe_;
    arguments.insert(arguments.end(),
                     {"--out", folder_ / "run", "--metrics", folder_ / "metrics",
                      "--checkpoint-every=7", "--patience=2", "--resume",
                      locally ? fmt::format("--stages={}", 1 + roll(3))
                              : fmt::format("--nodes={}", fmt::join(addresses_, ","))});
    driver_.emplace(troupe_program(), arguments);
    ASSERT_TRUE(leash_.until([&] { return said("stage 0 is on") > 0; })) << driver_->err();
  }

  /// Signals a node that is at work, by what the driver has said last. Returns its process.
  pid_t strike(int signal) {
    const std::string log = driver_->err();
    const std::string layout = log.substr(log.rfind("stage 0 is on"));
    const size_t line = layout.find(fmt::format(
        "stage {} is on node ", roll(static_cast<int>(occurrences(layout, " is on node ")))));
    const Words named = words(layout.substr(line, layout.find('\n', line) - line));
    const pid_t process =
        is_local_
            ? std::stoi(named.back())
            : nodes_.at(std::ranges::find(addresses_, named.back()) - addresses_.begin())->pid();
    ::kill(process, signal);
    struck_.push_back(process);
    return process;
  }

  void await_more(std::string_view words, int64_t before) {
    ASSERT_TRUE(leash_.until([&] { return said(words) > before; })) << driver_->err();
  }

  void restart_nodes() {
    for (size_t i = 0; i < nodes_.size(); ++i) {
      if (std::ranges::count(struck_, nodes_[i]->pid()) == 0) continue;
      nodes_[i].emplace(troupe_program(), words("node --patience 2 --listen " + addresses_[i]));
      nodes_[i]->address();
    }
    struck_.clear();
  }

  void kill_node() {
    const int64_t layouts = said("stage 0 is on");
    strike(SIGKILL);
    driver_->signal(SIGCONT);
    restart_nodes();
    await_more("stage 0 is on", layouts);
  }

  /// The driver is held still for a moment, so that it cannot finish the checkpoint first.
  void kill_node_in_checkpoint() {
    while (true) {
      const int64_t from = leash_.step();
      ASSERT_TRUE(leash_.until(
          [&] { return leash_.step() > from || is_writing_tensors(folder_ / "run"); }));
      driver_->signal(SIGSTOP);
      if (is_writing_tensors(folder_ / "run")) break;
      driver_->signal(SIGCONT);
    }
    kill_node();
  }

  void kill_node_in_recovery() {
    kill_node();
    kill_node();
  }

  void freeze_node() {
    const int64_t losses = said("is lost");
    const int64_t rollbacks = said("going on from step");
    const pid_t frozen = strike(SIGSTOP);
    await_more("is lost", losses);
    // The node wakes while the job recovers, or when the job has gone on without it.
    if (roll(2) == 0) await_more("going on from step", rollbacks);
    struck_.clear();
    if (!is_local_) ::kill(frozen, SIGCONT);  // The driver has killed one of its own.
    const int64_t layouts = said("stage 0 is on");
    const int64_t step = leash_.step();
    ASSERT_TRUE(
        leash_.until([&] { return said("stage 0 is on") > layouts || leash_.step() > step + 35; }));
  }

  void kill_driver() {
    driver_.reset();
    start_driver(!is_local_);
  }

  void terminate_driver() {
    driver_->signal(SIGTERM);
    ASSERT_TRUE(leash_.until([&] { return !is_running(driver_->pid()); }));
    ASSERT_EQ(driver_->wait(), 128 + SIGTERM) << driver_->err();
    start_driver(roll(2) == 0);
  }

  std::mt19937_64 dice_;
  Words recipe_;
  TempDir folder_;
  Leash leash_{folder_ / "metrics"};
  std::vector<std::optional<Process>> nodes_;
  Words addresses_;
  std::optional<Process> driver_;
  bool is_local_ = false;
  std::vector<pid_t> struck_;
  std::vector<void (ChaoticRun::*)()> kinds_{&ChaoticRun::kill_node,
                                             &ChaoticRun::kill_node_in_checkpoint,
                                             &ChaoticRun::kill_node_in_recovery,
                                             &ChaoticRun::freeze_node,
                                             &ChaoticRun::kill_driver,
                                             &ChaoticRun::terminate_driver};
};

/// `job` is the model and the data.
void expect_unharmed(const Words& job) {
  const int64_t seed = number_from_environment("TROUPE_TEST_SEED", 1);
  const int64_t faults = number_from_environment("TROUPE_CHAOS_FAULTS", 6);
  SCOPED_TRACE(fmt::format("seed {}", seed));
  const Words recipe =
      words(fmt::format("train --microbatches 2 --dropout 0.1 --replicas {} --steps {}",
                        1 + seed % 2, (faults + 1) * ChaoticRun::steps_per_fault),
            job);

  ChaoticRun run(seed, recipe);
  for (int fault = 0; fault < faults; ++fault) {
    run.suffer(fault);
    ASSERT_FALSE(testing::Test::HasFatalFailure()) << "in fault " << fault;
  }
  const std::string weights = run.finish();

  const TempDir calm;
  Words undisturbed = recipe;
  undisturbed.insert(undisturbed.end(), {"--stages", "1", "--out", calm.path()});
  ASSERT_EQ(run_troupe(undisturbed).status, 0);
  EXPECT_TRUE(weights == read_file(calm / "model.safetensors"));
}

TEST(Chaos, EveryFaultLeavesTheWeightsOfAnUndisturbedRun) {
  expect_unharmed(words("--batch 2 --seq 4",
                        {"--model", reference_gpt2(), "--data", reference_gpt2() / "tokens.bin"}));
}

TEST(Chaos, PackedConversationsAreUnharmedToo) {
  expect_unharmed(
      words("--batch 3", {"--model", reference("qwen2"), "--data", reference("text/chats.jsonl")}));
}

}  // namespace
}  // namespace troupe::test
