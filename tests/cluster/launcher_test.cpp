// One command line under a real Slurm and a real Open MPI, on several hosts.

#include <gmock/gmock.h>

#include "harness/chaos.hpp"
#include "hosts.hpp"
#include "programs.hpp"

namespace troupe::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

/// Hosts whose user has one home folder on all of them, as on most clusters.
class SharedHome : public Hosts {
 protected:
  std::string at_home(const std::string& line) const {
    return fmt::format("env --chdir={0} HOME={0} {1}", shared.path().string(), line);
  }

  static std::string recipe_of(int64_t steps) {
    return fmt::format("{0} --dropout 0.1 --steps {1} --model {2} --data {2}/tokens.bin",
                       tiny_steps, steps, (source_dir() / "tests/reference/gpt2").string());
  }

  void expect_trained_on(const Names& hosts, Process& job, int64_t steps) const {
    ASSERT_EQ(job.wait(), 0) << job.out() << job.err();
    for (int stage = 0; const std::string& host : hosts) {
      EXPECT_THAT(job.err(),
                  testing::ContainsRegex(fmt::format("stage {} is on node ({}|{}):", stage++, host,
                                                     addresses.at(host))));
    }
    EXPECT_TRUE(has_weights_of(shared / "run", recipe_of(steps)));
  }

  TempDir shared;
};

/// "desk" is the controller, and "one" to "three" compute.
class Slurm : public SharedHome {
 protected:
  void SetUp() override {
    Hosts::SetUp();
    if (IsSkipped()) return;
    if (start("desk", "which slurmctld slurmd srun").wait() != 0) {
      GTEST_SKIP() << "it needs Slurm: the packages slurmctld and slurmd";
    }
    write_file(shared / "slurm.conf",
               fmt::format("ClusterName=test\nSlurmctldHost=desk(10.0.0.9)\n"
                           "SlurmUser=nobody\nSlurmdUser=nobody\n"
                           "AuthType=auth/none\nCredType=cred/none\nProctrackType=proctrack/pgid\n"
                           "SlurmdParameters=config_overrides\n"
                           "StateSaveLocation={0}/state\nSlurmdSpoolDir={0}/%n\n"
                           "SlurmctldPidFile={0}/desk.pid\nSlurmdPidFile={0}/%n.pid\n"
                           "NodeName=one,two,three NodeAddr=10.0.0.[1-3] CPUs=2\n"
                           "PartitionName=all Nodes=ALL Default=YES\n",
                           shared.path().string()));
    start("desk", with_slurm("slurmctld -D"));
    for (const char* host : {"one", "two", "three"}) {
      start(host, with_slurm("sh -c 'slurmd -D & wait'"));  // The shell collects ended tasks.
    }
    ASSERT_TRUE(eventually([&] { return ask("sinfo --noheader --format=%D%t") == "3idle\n"; }));
  }

  /// As root, Slurm would set its tasks' groups, which a user namespace forbids.
  std::string with_slurm(const std::string& line) const {
    return at_home(fmt::format("SLURM_CONF={} unshare --map-user=65534 --map-group=65534 {}",
                               (shared / "slurm.conf").string(), line));
  }

  std::string ask(const std::string& line) { return run("desk", with_slurm(line)); }
};

TEST_F(Slurm, SrunMakesOneJobOfItsTasks) {
  Process& job = start("desk", with_slurm("srun --nodes 2 --nodelist one,two --ntasks-per-node 2 "
                                          "troupe train --out run " +
                                          recipe_of(20)));
  expect_trained_on({"one", "one", "two", "two"}, job, 20);
}

TEST_F(Slurm, AUsersOwnProgramNeedsNoCodeForIt) {
  Process& job = start("desk", with_slurm("srun --nodes 3 unet --steps 1 --data nowhere"));
  EXPECT_NE(job.wait(), 0);
  EXPECT_EQ(occurrences(job.err(), "nowhere"), 1) << "only rank 0 runs the action: " << job.err();
  Process& apart = start("desk", with_slurm("srun --nodes 3 unet --no-launcher --data nowhere"));
  apart.wait();
  EXPECT_EQ(occurrences(apart.err(), "nowhere"), 3) << apart.err();
}

TEST_F(Slurm, ARequeuedJobResumes) {
  constexpr int64_t steps = 1500;
  write_file(shared / "job.sh",
             "#!/bin/sh\nsrun troupe train --out run --checkpoint-every 50 --metrics metrics " +
                 recipe_of(steps) + "\n");
  ask("sbatch --nodes 3 --requeue --output log --open-mode append job.sh");
  ASSERT_TRUE(eventually([&] { return steps_logged(shared / "metrics") > 100; }));
  ask("scontrol requeue 1");
  const auto state = [&] { return ask("squeue --noheader --states all --format=%T"); };
  ASSERT_TRUE(eventually([&] { return state() == "PENDING\n"; })) << read_file(shared / "log");
  EXPECT_LT(steps_logged(shared / "metrics"), steps);
  ask("scontrol update job 1 StartTime=now");
  ASSERT_TRUE(eventually([&] { return state() == "COMPLETED\n"; })) << read_file(shared / "log");
  EXPECT_THAT(read_file(shared / "log"), HasSubstr("resuming from"));
  EXPECT_TRUE(has_weights_of(shared / "run", recipe_of(steps)));
}

using Launchers = SharedHome;

TEST_F(Launchers, MpirunMakesOneJobOfItsRanks) {
  // In place of ssh, each host runs the one command that arrives in its pipe.
  write_file(shared / "rsh", "#!/bin/sh\nhost=$1; shift; echo \"$*\" >\"$HOME/$host\"\n");
  std::filesystem::permissions(shared / "rsh", std::filesystem::perms::owner_all);
  for (const std::string host : {"two", "three"}) {
    run(host, at_home("mkfifo " + host));
    start(host, at_home(fmt::format("sh -c 'sh {}; exec sleep infinity'", host)));
  }
  Process& job = start(
      "one",
      at_home(fmt::format("mpirun --allow-run-as-root --mca plm_rsh_agent {} --mca "
                          "plm_rsh_no_tree_spawn 1 --host one,two,three troupe train --out run {}",
                          (shared / "rsh").string(), recipe_of(20))));
  expect_trained_on({"one", "two", "three"}, job, 20);
}

TEST_F(Launchers, TorchrunsVariablesDoTooAndAMissingOrDifferingRankIsNamed) {
  const auto start_rank = [&](const std::string& host, int rank,
                              const std::string& flags) -> Process& {
    return start(host, at_home(fmt::format("RANK={} WORLD_SIZE=2 MASTER_ADDR=one MASTER_PORT=29500 "
                                           "troupe train --out run {} {}",
                                           rank, recipe_of(20), flags)));
  };
  Process& lone = start_rank("one", 0, "--startup 0.2");
  EXPECT_EQ(lone.wait(), 1);
  EXPECT_THAT(lone.err(), AllOf(HasSubstr("rank 1 did not come"), HasSubstr("--no-launcher")));

  start_rank("two", 1, "--seed 1");
  Process& sweep = start_rank("one", 0, "--seed 0");
  EXPECT_EQ(sweep.wait(), 2);
  EXPECT_THAT(sweep.err(), HasSubstr("rank 1 differs from rank 0 in --seed"));

  Process& second = start_rank("two", 1, "");
  expect_trained_on({"one", "two"}, start_rank("one", 0, ""), 20);
  EXPECT_EQ(second.wait(), 0) << second.err();
}

}  // namespace
}  // namespace troupe::test
